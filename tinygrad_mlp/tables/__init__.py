"""Read a table file, train and evaluate a model on it, and save the model and a report.

`read_table` has three stages: `grid` decodes the file into text cells, `layout` locates the header
and the data rows, and `columns` infers each column's type and parses it. `fit_table` is the
workflow of the `fit` command.
"""

# ruff: noqa: E402
from ..errors import require_module

for _module in ("pandas", "sklearn", "chardet", "clevercsv", "python_calamine"):
    require_module(_module, "tables")

from .columns import Column
from .evaluation import Evaluation, evaluate_model
from .html_report import report
from .limits import TableError
from .model import TableModel, load_model, save_model
from .reading import Table, read_table
from .run import Run
from .workflow import fit_table
from .writing import to_csv

__all__ = [
    "Column",
    "Evaluation",
    "Run",
    "Table",
    "TableError",
    "TableModel",
    "evaluate_model",
    "fit_table",
    "load_model",
    "read_table",
    "report",
    "save_model",
    "to_csv",
]
