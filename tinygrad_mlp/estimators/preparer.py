"""TablePreparer: encodes a DataFrame as a numeric feature matrix."""

import copy
import difflib
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.decomposition import PCA
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from . import columns
from .columns import Plan
from .constraints import POSITIVE_INTEGER, Constraints, Interval, StrOptions
from .state import serialize_parameters
from .validation import restore_on_error


class TablePreparer(TransformerMixin, BaseEstimator):
    """Encodes, imputes and scales each column of a table according to its inferred type.

    Put it in a Pipeline, so that each fold fits its own. Columns are matched by name.

    >>> import pandas as pd
    >>> table = pd.DataFrame({"x": [-5, -4, -2, 3, 5], "pet": list("cdcdc"), "year": 2020})
    >>> preparer = TablePreparer(scaling="range").fit(table)
    >>> preparer.transform(table).astype(float).round(3).T.tolist()
    [[0.0, 0.1, 0.3, 0.8, 1.0], [0.0, 1.0, 0.0, 1.0, 0.0]]
    >>> print(preparer.summary())
    x     a number
    pet   two categories: c is 0 and d is 1
    year  dropped: it is the same in every row

    Args:
        scaling: "zscore", "range" or None, for numbers, ranks and dates. Indicators stay 0 and 1.
        feature_range: what "range" scales to.
        n_components: reduce by PCA to this many columns or, below 1, to this fraction of variance.
        ordered: for each ordered column, its categories from lowest to highest.
        categorical: columns to treat as categories regardless of their dtype.
        drop: columns to exclude.
        keep: columns never to drop as identifiers or free text.
        max_categories: the maximum number of indicators per column, for its most frequent values.
        max_indicators: a column with more categories becomes one feature for an embedding: the
            index in its "categories", or -1 for any other value. Its plan has "is_indexed".
        clip: whether `transform` limits dates and years to their range in `fit`, and other numbers
            to that range extended by its own width on each side. Phases of dates are not limited.
        dtype: of the matrix. float32 trains about twice as fast.

    Attributes:
        columns_: a dict for each column, with its "name", its "kind" ("number", "category",
            "ordered", "date", or why it is left out: "dropped", "empty", "constant", "identifier",
            "text"), the "action" in words, and the names of the "features" made from it.
    """

    _parameter_constraints: ClassVar[Constraints] = {
        "scaling": [StrOptions({"zscore", "range"}), None],
        "feature_range": [tuple, list],
        "n_components": [
            POSITIVE_INTEGER,
            Interval(Real, 0, 1, closed="neither"),
            None,
        ],
        "ordered": [dict, None],
        **{name: ["array-like", str] for name in ("categorical", "drop", "keep")},
        "max_categories": [Interval(Integral, 2, None, closed="left")],
        "max_indicators": [Interval(Integral, 2, None, closed="left"), None],
        "clip": ["boolean"],
        "dtype": [StrOptions({"float32", "float64"})],
    }

    def __init__(
        self,
        scaling: str | None = "zscore",
        *,
        feature_range: tuple[float, float] = (0, 1),
        n_components: float | None = None,
        ordered: Mapping[Any, Sequence[Any]] | None = None,
        categorical: Sequence[Any] = (),
        drop: Sequence[Any] = (),
        keep: Sequence[Any] = (),
        max_categories: int = 100,
        max_indicators: int | None = None,
        clip: bool = True,
        dtype: str = "float32",
    ) -> None:
        self.scaling, self.feature_range, self.n_components = scaling, feature_range, n_components
        self.ordered, self.categorical, self.drop, self.keep = ordered, categorical, drop, keep
        self.max_categories, self.max_indicators = max_categories, max_indicators
        self.clip, self.dtype = clip, dtype

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        tags.transformer_tags.preserves_dtype = [self.dtype]
        return tags

    @restore_on_error
    def fit(self, X: Any, y: Any = None) -> Self:
        """Infer the type, categories, median and scale of each column of `X`. `y` is ignored."""
        self._validate_params()
        table = _split_columns(X)
        self.columns_ = self._infer_plans(table)
        if not self._get_used_plans():
            row_count = len(next(iter(table.values())))
            raise ValueError(
                f"No column is left to learn from in {row_count} samples:\n{self.summary()}"
            )
        self._warn_dropped_columns()
        for plan in self._get_used_plans():
            if not self.clip:
                plan.pop("limits", None)
            if plan["kind"] != "category":
                self._fit_scale(plan, table[plan["name"]])
            elif (count := len(plan["categories"])) > (self.max_indicators or count):
                plan |= {"features": [plan["name"]], "is_indexed": True}
                plan["action"] = (
                    f"an index for an embedding: {count} of {plan['distinct']} categories"
                )
        self._set_input_features()
        self.components_ = self.center_ = None
        if self.n_components is not None:
            pca = PCA(self.n_components, random_state=0).fit(self._encode_table(table))
            self.components_, self.center_ = np.ascontiguousarray(pca.components_), pca.mean_
        return self

    def _warn_dropped_columns(self) -> None:
        messages = [
            f"Column {plan['name']!r} was {plan['action']}."
            for plan in self.columns_
            if not plan["features"] and plan["kind"] != "dropped"
        ]
        if messages:
            warnings.warn(
                f"{' '.join(messages)} List a column in `drop` to silence this warning, or in "
                "`keep` if it is not an identifier or free text.",
                UserWarning,
                stacklevel=4,
            )

    def _infer_plans(self, table: dict[str, pd.Series]) -> list[Plan]:
        orders = {str(name): order for name, order in (self.ordered or {}).items()}
        _, categorical, drop, keep = (
            _validate_column_names(names, table)
            for names in (orders, self.categorical, self.drop, self.keep)
        )
        plans, filtered_plans = [], []
        for name, column in table.items():
            if name in drop:
                plan = columns.make_drop_plan(name, "dropped", "excluded by the user")
            else:
                plan = columns.infer_plan(
                    name, column, orders.get(name), name in categorical, self.max_categories
                )
            is_exempt = name in keep or name in categorical
            plans.append(plan)
            filtered_plans.append(
                plan if is_exempt else columns.detect_uninformative(plan, column) or plan
            )
        if not any(
            plan["features"] for plan in filtered_plans
        ):  # then a row index is the only input
            return [
                plan if plan["kind"] == "number" else filtered
                for plan, filtered in zip(plans, filtered_plans)
            ]
        return filtered_plans

    def _fit_scale(self, plan: Plan, column: pd.Series) -> None:
        """Fit the scaling of the first feature. The others are already within [-1, 1]."""
        plan["offset"], plan["scale"] = 0.0, 1.0
        if plan["varies"] and self.scaling is not None:
            values = columns.encode_column(plan, column)[0]
            if self.scaling == "zscore":
                unit = 2.0 ** np.frexp(abs(values).max())[1]  # prevents underflow in the squares
                plan["offset"] = float(values.mean())
                plan["scale"] = float((values / unit).std() * unit)
            else:
                low, high = self.feature_range
                if not low < high:
                    raise ValueError(
                        f"feature_range must be (low, high), not {self.feature_range}."
                    )
                plan["scale"] = float(np.ptp(values) / (high - low))
                plan["offset"] = float(values.min() - low * plan["scale"])

    def _set_input_features(self) -> None:
        self.feature_names_in_ = np.array([plan["name"] for plan in self.columns_], object)
        self.n_features_in_ = len(self.columns_)

    def _get_used_plans(self) -> list[Plan]:
        return [plan for plan in self.columns_ if plan["features"]]

    def transform(self, X: Any) -> np.ndarray:
        """Encode `X`. Categories not seen in `fit` get no indicator; extra columns are ignored."""
        check_is_fitted(self)
        table = _split_columns(X)
        if not hasattr(X, "columns") and not isinstance(X, Mapping):  # match by position
            if len(table) != self.n_features_in_:
                raise ValueError(
                    f"X has {len(table)} features, but TablePreparer is expecting "
                    f"{self.n_features_in_} features as input."
                )
            table = dict(zip(self.feature_names_in_, table.values()))
        _validate_column_names([plan["name"] for plan in self._get_used_plans()], table)
        matrix = self._encode_table(table)
        return matrix if self.components_ is None else (matrix - self.center_) @ self.components_.T

    def _encode_table(self, table: dict[str, pd.Series]) -> np.ndarray:
        row_count = len(next(iter(table.values())))
        width = sum(len(plan["features"]) for plan in self._get_used_plans())
        matrix, feature_index = np.empty((row_count, width), self.dtype, order="F"), 0
        for plan in self._get_used_plans():
            features = columns.encode_column(plan, table[plan["name"]])
            if "scale" in plan:
                features[0] = (features[0] - plan["offset"]) / plan["scale"]
            for feature in features:
                matrix[:, feature_index] = feature
                feature_index += 1
        return matrix

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the name of each output feature. `input_features` is ignored."""
        check_is_fitted(self)
        if self.components_ is not None:
            return np.array([f"component {i + 1}" for i in range(len(self.components_))], object)
        return np.array([name for plan in self.columns_ for name in plan["features"]], object)

    def summary(self) -> str:
        """Return one line per column that describes its encoding."""
        width = max(len(plan["name"]) for plan in self.columns_)
        return "\n".join(f"{plan['name']:{width}}  {plan['action']}" for plan in self.columns_)

    def to_state(self) -> dict[str, Any]:
        """Return the fitted preparer as built-in types and arrays, for `from_state`."""
        check_is_fitted(self)
        fitted = {"columns": self.columns_, "components": self.components_, "center": self.center_}
        return {"parameters": serialize_parameters(self), **copy.deepcopy(fitted)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Rebuild a fitted preparer from the `state` that `to_state` returned."""
        self = cls(**state["parameters"])
        self.columns_ = copy.deepcopy(state["columns"])
        self.components_, self.center_ = (
            None if state[name] is None else np.array(state[name], self.dtype)
            for name in ("components", "center")
        )
        self._set_input_features()
        return self


def _split_columns(X: Any) -> dict[str, pd.Series]:
    if not isinstance(X, pd.DataFrame):
        if sparse.issparse(X):
            raise TypeError("TablePreparer takes a table, not a sparse matrix. Use X.toarray().")
        if hasattr(X, "columns"):  # another library's table
            X = {name: X[name].to_list() for name in X.columns}
        elif not isinstance(X, Mapping):
            cells = np.array(X, object) if isinstance(X, list) else X  # keeps numbers numeric
            X = check_array(cells, dtype=None, ensure_all_finite=False)
        X = pd.DataFrame(X)
    if X.empty:
        raise ValueError(f"The table is empty: it has {len(X)} rows and {X.shape[1]} columns.")
    table = {str(name): column for name, column in X.items()}
    if len(table) < X.shape[1]:
        name = Counter(map(str, X.columns)).most_common(1)[0][0]
        raise ValueError(f"Several columns are named {name!r}. Give each its own name.")
    return table


def _validate_column_names(requested: Any, table: dict[str, pd.Series]) -> set[str]:
    """Return the `requested` names as strings, after checking that `table` has each column."""
    names = [requested] if isinstance(requested, str) else [str(name) for name in requested]
    for name in names:
        if name not in table:
            matches = difflib.get_close_matches(name, table, 1)
            hint = f"Did you mean {matches[0]!r}?" if matches else f"It has {list(table)[:20]}."
            raise ValueError(f"The table has no column {name!r}. {hint}")
    return set(names)
