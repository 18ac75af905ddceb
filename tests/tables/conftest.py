import pytest

from tests.tables.samples import make_houses, write_csv
from tinygrad_mlp import tables


@pytest.fixture
def make_table(tmp_path):
    return lambda frame, **options: tables.read_table(
        write_csv(frame, tmp_path / "t.csv"), **options
    )


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """One run for each task and model, on a file as Excel saves it in Brazil."""
    path = write_csv(make_houses(), tmp_path_factory.mktemp("tables") / "casas.csv", brazilian=True)
    table = tables.read_table(path)
    return {
        "classification": tables.fit_table(table, "porte", drop="valor", model="mlp"),
        "regression": tables.fit_table(table, "valor", drop="porte", hidden=[4], seed=3),
        "ensemble classification": tables.fit_table(table, "porte", drop="valor", model="ensemble"),
        "ensemble regression": tables.fit_table(table, "valor", drop="porte", model="ensemble"),
    }


@pytest.fixture(
    params=["classification", "regression", "ensemble classification", "ensemble regression"]
)
def run(request, runs):
    return runs[request.param]
