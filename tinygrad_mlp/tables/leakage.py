"""Find input columns that determine the target, and so may be derived from it."""

import numpy as np
import pandas as pd
from sklearn.feature_selection import f_classif, r_regression
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from ..estimators import TablePreparer
from .limits import quote_items
from .scores import split_by_target

MIN_ROW_COUNT, MAX_ROW_COUNT = 30, 4000
MAX_TESTED_COLUMNS, MAX_FORMULA_COLUMNS = 5, 200
MIN_SINGLE_COLUMN_SCORE = 0.98  # of one column's tree on unseen rows: R2 or balanced accuracy
MAX_FORMULA_ERROR = 1e-5  # the fraction of the variance that rounding may leave unexplained
ADVICE = "A column that is not known before the target inflates the scores: --drop it."


def get_feature_slices(preparer: TablePreparer) -> dict[str, slice]:
    """Return the range of each input column's features in the matrix of `preparer`."""
    plans = [plan for plan in preparer.columns_ if plan["features"]]
    ends = np.cumsum([len(plan["features"]) for plan in plans]).tolist()
    return {plan["name"]: slice(end - len(plan["features"]), end) for plan, end in zip(plans, ends)}


def describe_leaks(
    inputs: pd.DataFrame, y: np.ndarray, target_names: list[str], preparer: TablePreparer
) -> list[str]:
    """Return a note for each target that one column of `inputs`, or a formula, gives away."""
    if len(y) < MIN_ROW_COUNT:
        return []
    rows = np.random.default_rng(0).choice(len(y), min(len(y), MAX_ROW_COUNT), replace=False)
    inputs, y, notes = inputs.iloc[rows], y[rows], []
    x, slices = preparer.transform(inputs), get_feature_slices(preparer)
    is_regression = y.dtype.kind == "f"
    targets = zip(target_names, split_by_target(y)) if is_regression else [("the class", y)]
    for name, target in targets:
        subject = quote_items([name]) if is_regression else name
        if is_regression and (terms := _find_formula_columns(inputs, target)):
            notes.append(
                f"{subject} is a sum, multiple or product of {quote_items(terms)}. {ADVICE}"
            )
        elif columns := _find_predictive_columns(x, target, slices):
            verb = "each predict" if len(columns) > 1 else "alone predicts"
            notes.append(f"{quote_items(columns)} {verb} {subject} almost perfectly. {ADVICE}")
    return notes


def _find_predictive_columns(x: np.ndarray, y: np.ndarray, slices: dict[str, slice]) -> list[str]:
    """Fit a tree on each of the columns most associated with `y`, and test it on half the rows."""
    if is_regression := y.dtype.kind == "f":
        y = pd.Series(y).rank().to_numpy()  # so that a skewed target's tail does not dominate
        tree = DecisionTreeRegressor(max_leaf_nodes=64, random_state=0)
    else:
        tree = DecisionTreeClassifier(max_leaf_nodes=64, random_state=0)
    with np.errstate(all="ignore"):  # a constant feature has no statistic
        association = np.nan_to_num(
            abs(r_regression(x, y)) if is_regression else f_classif(x, y)[0]
        )
    names = sorted(slices, key=lambda name: -association[slices[name]].max())
    columns = []
    for name in names[:MAX_TESTED_COLUMNS]:
        features, actual = x[:, slices[name]], y[1::2]
        tree.fit(features[::2], y[::2])
        if is_regression:
            score = tree.score(features[1::2], actual)
        else:
            recalls = pd.Series(tree.predict(features[1::2]) == actual).groupby(actual).mean()
            score = recalls.mean() if len(recalls) > 1 else 0
        if score >= MIN_SINGLE_COLUMN_SCORE:
            columns.append(name)
    return columns


def _find_formula_columns(inputs: pd.DataFrame, y: np.ndarray) -> list[str]:
    """Return the columns of which `y`, or its logarithm, is an exact linear function."""
    numbers = inputs.select_dtypes("number").iloc[:, :MAX_FORMULA_COLUMNS]
    numbers = numbers.loc[:, numbers.notna().mean() > 0.9]
    logarithms = np.log(numbers.loc[:, (numbers > 0).mean() > 0.9].where(numbers > 0))
    for frame, target in (numbers, y), (logarithms, np.log(np.where(y > 0, y, np.nan))):
        matrix = np.column_stack([frame, target])
        matrix = matrix[~np.isnan(matrix).any(1)]
        if frame.columns.empty or len(matrix) < max(MIN_ROW_COUNT, 2 * matrix.shape[1]):
            continue
        if not (scale := matrix.std(0))[-1]:
            continue
        matrix = (matrix - matrix.mean(0)) / np.where(scale > 0, scale, 1)
        weights = np.linalg.lstsq(matrix[:, :-1], matrix[:, -1])[0]
        if np.mean((matrix[:, :-1] @ weights - matrix[:, -1]) ** 2) < MAX_FORMULA_ERROR:
            return frame.columns[abs(weights) > MAX_FORMULA_ERROR**0.5].tolist()
    return []
