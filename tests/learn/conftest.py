import pytest


@pytest.fixture
def pyplot():
    """pyplot with a headless backend. Its figures are closed after the test."""
    pytest.importorskip("matplotlib").use("Agg")
    from matplotlib import pyplot

    yield pyplot
    pyplot.close("all")
