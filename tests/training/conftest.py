import pytest

import tinygrad_mlp as tg


@pytest.fixture(params=[True, False], ids=["engine", "eager"])
def fit(request):
    """`tg.fit`, once on the engine and once eagerly."""

    def run_fit(*arguments, **options):
        history = tg.fit(*arguments, compile=request.param, **options)
        assert history.compiled == request.param or not history.train_loss
        return history

    return run_fit
