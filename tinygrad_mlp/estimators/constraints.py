"""Constraints on constructor parameters, for `_parameter_constraints`.

scikit-learn does not export its constraint classes, so this is the only module that imports them.
"""

from numbers import Integral, Real
from typing import Any

from sklearn.utils._param_validation import HasMethods, Interval, Options, StrOptions

__all__ = ["HasMethods", "Interval", "Options", "StrOptions"]

type Constraints = dict[str, list[Any]]
AUTO = StrOptions({"auto"})
POSITIVE_INTEGER = Interval(Integral, 1, None, closed="left")
POSITIVE = Interval(Real, 0, None, closed="neither")
NON_NEGATIVE = Interval(Real, 0, None, closed="left")
FRACTION = Interval(Real, 0, 1, closed="left")
