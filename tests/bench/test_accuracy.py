"""The method and the report of the accuracy benchmark."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyClassifier

from bench import accuracy


def test_rare_classes_are_dropped_and_the_error_is_the_offset_log_loss(tmp_path):
    (tmp_path / "classification").mkdir()
    table = pd.DataFrame({"x": range(109), "target": [7] * 50 + [3] * 50 + [5] * 9})
    table.to_csv(tmp_path / "classification" / "coins.tsv.gz", sep="\t", index=False)
    x, y, is_classification = accuracy.read_table(accuracy.find_tables(tmp_path)["coins"])
    assert x.shape == (100, 1)
    result = accuracy.measure_split(DummyClassifier(), x, y, is_classification, seed=0)
    assert result["error"] == pytest.approx(np.log(2) + 0.01)


def test_report_compares_saved_results_on_their_common_tables(tmp_path, capsys):
    saved = {"ensemble": [(0.1, 1), (0.4, 1), (9, 9)], "catboost": [(0.8, 2), (0.2, 8)]}
    for name, results in saved.items():
        (tmp_path / name).mkdir()
        for table, (error, seconds) in zip("abc", results):
            result = {"error": error, "wall_seconds": seconds, "cpu_seconds": 1}
            (tmp_path / name / f"{table}.json").write_text(json.dumps(result))
    accuracy.print_report(list("abc"), tmp_path)
    last_line = " ".join(capsys.readouterr().out.splitlines()[-1].split())
    assert last_line == "ensemble / catboost 0.500 1 of 2 4.00x 1.00x"
