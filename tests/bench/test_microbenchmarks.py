import pytest

from bench import microbenchmarks


def test_all_cases_run_and_are_sorted_by_descending_ratio(torch, monkeypatch, capsys):
    def fake_measure_seconds(run, peer_run):
        run(), peer_run()
        return [
            3.0 if getattr(run, "func", None) is microbenchmarks.tg.nn.utils.clip_grad_norm_ else 1,
            1,
        ]

    monkeypatch.setattr(microbenchmarks, "measure_seconds", fake_measure_seconds)
    monkeypatch.setattr(microbenchmarks, "MATRIX_SIZES", (16,))
    monkeypatch.setattr(microbenchmarks.tg, "set_num_threads", lambda count: None)
    monkeypatch.setattr(microbenchmarks.scaling, "BASE_SIZE", 1)
    microbenchmarks.main([])
    _, first, *_, last = capsys.readouterr().out.splitlines()
    assert first.split() == ["clip_grad_norm_", "3000000", "3.0"]
    assert (
        last == f"1 of {sum(map(len, microbenchmarks.GROUPS.values()))} cases have a ratio above 2."
    )


def test_unknown_case_name_is_rejected(torch, capsys):
    with pytest.raises(SystemExit):
        microbenchmarks.main(["layers", "Conv2d"])
    assert "no case or group named Conv2d" in capsys.readouterr().err
