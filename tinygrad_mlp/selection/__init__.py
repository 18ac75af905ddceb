"""Model selection: cross-validation splitters, topology search and fit diagnosis."""

# ruff: noqa: E402
from ..errors import require_module

require_module("sklearn", "all")

from .diagnosis import Diagnosis, diagnose
from .search import TopologySearch
from .splitters import Bootstrap, ClusterStratifiedKFold

__all__ = ["Bootstrap", "ClusterStratifiedKFold", "Diagnosis", "TopologySearch", "diagnose"]
