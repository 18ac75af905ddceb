"""scikit-learn estimators that train on the engine."""

# ruff: noqa: E402
from ..errors import require_module

require_module("sklearn", "all")
require_module("pandas", "all")

from .adatron import Adatron
from .ensemble import MLPEnsembleClassifier, MLPEnsembleRegressor
from .mlp import MLPClassifier, MLPRegressor
from .neurons import Adaline, Perceptron
from .preparer import TablePreparer

__all__ = [
    "Adaline",
    "Adatron",
    "MLPClassifier",
    "MLPEnsembleClassifier",
    "MLPEnsembleRegressor",
    "MLPRegressor",
    "Perceptron",
    "TablePreparer",
]
