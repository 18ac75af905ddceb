"""The lists of names in docs/pytorch.md are accurate."""

import re
import traceback
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest

import tinygrad_mlp as tg

PAGE = (Path(__file__).parents[2] / "docs" / "pytorch.md").read_text("utf-8")


def parse_table(heading, library):
    """Yield each module in the table under `heading`, with the names listed for it."""
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    table_rows = re.findall(r"^\| `(torch.*?)` \|(.*)", section, re.MULTILINE)
    assert len(table_rows) > 5
    for path, names in table_rows:
        yield attrgetter(path)(SimpleNamespace(torch=library)), re.findall(r"`(\w+)`", names)


def test_listed_names_exist_in_both_libraries(torch):
    for module, names in (*parse_table("What exists", tg), *parse_table("What exists", torch)):
        assert [name for name in names if not hasattr(module, name)] == []


def test_every_layer_loss_and_optimizer_is_listed(torch):
    for (module, names), (torch_module, _) in zip(
        parse_table("What exists", tg), parse_table("What exists", torch)
    ):
        if hasattr(module, "__path__") and module is not tg.autograd:
            public_names = {n for n, item in vars(module).items() if callable(item) and n[0] != "_"}
            assert {name for name in public_names if hasattr(torch_module, name)} <= set(names)


def test_unsupported_names_raise_attribute_error():
    for owner, names in parse_table("What does not exist", tg):
        for name in names:
            with pytest.raises(AttributeError, match="not supported"):
                getattr(owner, name)


@pytest.mark.parametrize("source", ["tg.float16", "tg.zeroes", "tg.nn.Lineer", "tg.ones(1).half"])
def test_missing_name_message_composes_with_python_suggestion(source):
    with pytest.raises(AttributeError) as error:
        eval(source)
    assert ".." not in traceback.format_exception_only(error.value)[-1]
