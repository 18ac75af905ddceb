from bench import estimators


def test_each_section_prints_its_table(monkeypatch, capsys):
    def fake_measure_seconds(run):
        run()
        return 1.0

    monkeypatch.setattr(estimators, "measure_seconds", fake_measure_seconds)
    monkeypatch.setattr(estimators, "CORE_COUNT", 1)
    monkeypatch.setattr(estimators, "TOPOLOGIES", [(2,)])
    monkeypatch.setattr(estimators, "BATCH_SIZES", [200])
    monkeypatch.setattr(estimators, "NEURON_ROW_COUNTS", [30])
    estimators.main(["--datasets", "wine"])
    output = capsys.readouterr().out
    for row in ("fit, a new shape", "search", "wine, batch 200", "wine, 100,000", "Adatron, 30"):
        assert f"| {row}" in output
