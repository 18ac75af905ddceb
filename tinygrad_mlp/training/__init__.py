"""`fit` and `fit_many`: whole training runs in one call."""

from .fitting import fit
from .history import History
from .multi_model import fit_many

__all__ = ["History", "fit", "fit_many"]
