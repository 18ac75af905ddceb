"""`Run`, the result of `fit_table`, and its conversion to JSON, text and a Python script."""

import textwrap
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ..selection import Diagnosis, TopologySearch
from ..training import History
from .evaluation import Evaluation, align_columns
from .limits import pluralize
from .split_detection import Split
from .training import Choice

POOR_GENERALIZATION = "poor generalization"
ADVICE = {  # keyed by (verdict, whether the model's size was selected automatically)
    ("underfitting", True): "The columns may not hold enough to predict the target. New columns "
    "are likelier to help than more rows.",
    ("underfitting", False): "Increase --hidden, or omit it to run a search.",
    ("overfitting", True): "Add rows, or --drop the columns that have no bearing on the target.",
    ("overfitting", False): "Add rows, reduce --hidden, or omit it to run a search.",
}


@dataclass(repr=False, kw_only=True)
class Run(Evaluation):
    """A trained model with its scores and training details. `str(run)` is a summary.

    It adds these attributes to the `Evaluation` of the test set.

    Attributes:
        split: which rows were held out, and why.
        choice: why the network or the ensemble was kept.
        options: the arguments of `fit_table` that reproduce the run.
        uses: how each column was preprocessed, or why it was dropped.
        duplicates: the number of rows that repeat an earlier row.
        train_lines, test_lines: the file line numbers of the rows in each set.
        search: the fitted `TopologySearch`, or None if no search ran.
        history: the training and validation loss per epoch. None for an ensemble.
        diagnosis: None if there are too few distinct rows for a test set. Then `test_lines` is
            empty, and the scores are computed on the training rows.
    """

    split: Split
    choice: Choice
    options: dict[str, Any]
    task_reason: str
    uses: dict[str, str]
    duplicates: int
    train_lines: np.ndarray
    test_lines: np.ndarray
    search: TopologySearch | None
    history: History | None
    diagnosis: Diagnosis | None

    @property
    def hidden(self) -> list[int]:
        """The widths of the hidden layers of the network, or of each member of the ensemble."""
        module = self.model.estimator.module_
        is_mlp = self.model.kind == "mlp"
        return list(module.widths[1:-1] if is_mlp else module.architecture.widths[:-1])

    @property
    def candidates(self) -> list[dict[str, Any]]:
        """The networks that the search tried, in order, with their cross-validated scores.

        A score is the negated log loss, or the negated MSE over the target's variance.
        """
        if self.search is None:
            return []
        results = self.search.cv_results_
        return [
            {
                "hidden": list(results["topology"][index]),
                "alpha": results["params"][index].get("alpha"),
                "weights": int(results["n_weights"][index]),
                "train": float(results["mean_train_score"][index]),
                "validation": float(results["mean_test_score"][index]),
                "standard_error": float(results["sem_test_score"][index]),
                "chosen": index == self.search.best_index_,
            }
            for index, error in enumerate(results["error"])
            if not error
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `tinygrad-mlp fit --json` prints."""
        row_count, used_row_count = (
            len(self.table.frame),
            len(self.train_lines) + len(self.test_lines),
        )
        classes = [labels[0] if len(labels) == 1 else labels for labels in self.model.classes]
        return super().to_dict() | {
            **({"classes": classes} if classes else {}),
            "split": {
                "kind": self.split.kind,
                "columns": self.split.columns,
                "description": self.split.description,
            },
            "rows_without_target": row_count - used_row_count,
            "duplicate_rows": self.duplicates,
            "train_rows": len(self.train_lines),
            "test_rows": len(self.test_lines),
            "columns": {name: str(column) for name, column in self.table.columns.items()},
            "preparation": self.uses,
            "choice": asdict(self.choice),
            "hidden": self.hidden,
            "baselines": self.baselines,
            "diagnosis": self.diagnosis and self.diagnosis.verdict,
            "search": self.candidates,
            "seed": self.options["seed"],
        }

    def describe_rows(self) -> str:
        text = (
            f"Read {pluralize(len(self.table.frame), 'row')}. Trained on {len(self.train_lines):,} "
            f"and tested on {len(self.test_lines):,}."
        )
        if self.duplicates and len(self.test_lines) and self.split.kind == "random":
            text += (
                f" Kept {pluralize(self.duplicates, 'duplicate row')} on one side of each split."
            )
        return f"{text} {self.split.description}" if len(self.test_lines) else text

    def describe_task(self) -> str:
        classes = f" into {len(self.model.classes)} classes" if self.model.classes else ""
        return f"{self.model.task.capitalize()}{classes}, {self.task_reason}."

    def describe_network(self) -> str:
        if self.model.kind == "ensemble":
            return (
                f"The ensemble averages {len(self.model.estimator.module_.members)} networks with "
                f"embeddings and hidden layers of {'-'.join(map(str, self.hidden))}."
            )
        widths = "-".join(map(str, self.model.estimator.module_.widths))
        layers = pluralize(len(self.hidden), "hidden layer") if self.hidden else "no hidden layer"
        origin = (
            f"chosen from {pluralize(len(self.candidates), 'candidate')}"
            if self.search
            else "as asked"
        )
        return f"The network is {widths}, with {layers}, {origin}."

    def list_facts(self) -> list[str]:
        """Return sentences on the rows, the task, the model and why it was kept."""
        facts = self.describe_rows(), self.describe_task(), self.describe_network()
        return list(filter(None, [*facts, self.choice.reason]))

    def describe_fit(self) -> str:
        """Return the diagnosis, with advice in terms of the command's options."""
        if (diagnosis := self.diagnosis) is None:
            return "Not tested. To learn how it does on new rows, add rows that differ."
        advice = ADVICE.get((diagnosis.verdict, "hidden" not in self.options), "")
        if diagnosis.verdict == POOR_GENERALIZATION:
            advice = diagnosis.advice
        return f"{diagnosis.verdict.capitalize()}. {diagnosis.evidence} {advice}".rstrip()

    def to_python_script(self) -> str:
        """Return a Python script that reproduces the run."""

        def format_arguments(first: str, options: dict[str, Any]) -> str:
            return ", ".join([first, *(f"{name}={value!r}" for name, value in options.items())])

        read_arguments = format_arguments(repr(str(self.table.path)), self.table.options)
        return (
            "from tinygrad_mlp import tables\n\n"
            f"table = tables.read_table({read_arguments})\n"
            f"run = tables.fit_table({format_arguments('table', self.options)})\n"
            "print(run)\n"
            "tables.save_model(run.model, 'model.safetensors')\n"
            "tables.report(run, 'report.html')\n"
        )

    def __str__(self) -> str:
        columns = [[name, str(self.table.columns[name]), use] for name, use in self.uses.items()]
        parts = [
            align_columns([["Column", "read as", "used as"], *columns]),
            "\n".join(f"Note: {note}" for note in self.notes),
            "\n".join(map(_wrap, self.list_facts())),
            align_columns(self.format_score_table()),
            _wrap(self.describe_fit()),
        ]
        return "\n\n".join(filter(None, parts))


def _wrap(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False)
