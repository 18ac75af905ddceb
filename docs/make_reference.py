"""Generate reference.md from the docstrings: `python docs/make_reference.py`."""

import inspect
import textwrap
from importlib import import_module
from pathlib import Path

REFERENCE_PATH = Path(__file__).with_name("reference.md")
# Module path -> documented names. None selects the module's `__all__`.
DOCUMENTED_NAMES = {
    "": [
        "fit",
        "fit_many",
        "History",
        "compile",
        "Op",
        "apply",
        "save",
        "load",
        "set_num_threads",
        "set_deferred_execution",
        "explain_deferred_execution",
    ],
    ".nn": ["PeriodicEmbedding", "CategoricalEmbedding"],
    ".optim": ["Optimizer", "Rprop", "NormalizedGD", "LevenbergMarquardt"],
    ".optim.lr_scheduler": ["InverseTimeLR", "LambdaScheduler"],
    ".estimators": None,
    ".selection": None,
    ".learn": None,
    ".tables": None,
}
INTRODUCTION = """# Reference

The names that PyTorch lacks or that this library extends, generated from their docstrings by
`docs/make_reference.py`. [The others](pytorch.md#what-exists) take PyTorch's arguments."""


def format_signature(name: str, obj: object) -> str:
    """Format the signature of `obj` under `name`, without annotations."""
    if isinstance(obj, type) and issubclass(obj, Exception):
        return name
    parameters = inspect.signature(obj).parameters.values()
    unannotated = inspect.Signature(
        [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    )
    return textwrap.fill(f"{name}{unannotated}", 100, subsequent_indent="    ")


def render_reference() -> str:
    parts = [INTRODUCTION]
    for path, names in DOCUMENTED_NAMES.items():
        module = import_module(f"tinygrad_mlp{path}")
        parts.append(f"## `{module.__name__}`")
        for name in names or module.__all__:
            obj = getattr(module, name)
            text = f"{format_signature(name, obj)}\n\n{inspect.getdoc(obj)}"
            parts.append(f"### `{name}`\n\n```text\n{text}\n```")
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(), "utf-8")
