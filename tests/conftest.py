import pytest
from hypothesis import HealthCheck, settings

import tinygrad_mlp as tg

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    tg.manual_seed(0)


@pytest.fixture(scope="session")
def torch():
    """PyTorch, as an oracle. Without it, the tests that ask for it are skipped."""
    module = pytest.importorskip("torch")
    module.set_num_threads(1)
    return module
