"""Compiled training of complete models gives the same parameters as eager training."""

import pytest

import tinygrad_mlp as tg
from tests.compiler.differential import assert_close
from tinygrad_mlp import nn, optim
from tinygrad_mlp.distributions import Categorical, Normal, kl_divergence
from tinygrad_mlp.nn import functional as F

ACTIVATIONS = """GELU() GELU('tanh') SiLU() ELU() SELU() LeakyReLU(0.2,True) Softplus() Mish()
PReLU(8) LogSigmoid()"""


def make_regression_problem(*hidden_layers):
    model = nn.Sequential(nn.Linear(3, 8, bias=False), *hidden_layers, nn.Linear(8, 2))
    return model, nn.SmoothL1Loss(), tg.randn(40, 3), tg.randn(40, 2)


def make_character_problem():
    layers = nn.Embedding(9, 4, padding_idx=0), nn.BatchNorm1d(3), nn.Flatten(), nn.Linear(12, 9)
    return (
        nn.Sequential(*layers),
        nn.CrossEntropyLoss(),
        tg.randint(9, (40, 3)),
        tg.randint(9, (40,)),
    )


class Oscillator(nn.Module):
    """Its output is the residual of u'' + u = 0, so training takes third derivatives."""

    def __init__(self):
        super().__init__()
        self.u = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, t):
        u = self.u(t := t.clone().requires_grad_())
        (velocity,) = tg.autograd.grad(u, t, tg.ones_like(u), create_graph=True)
        return tg.autograd.grad(velocity.sum(), t, create_graph=True)[0] + u


def make_variational_problem():
    def loss(out, y):
        posterior = Normal(out[:, 0], F.softplus(out[:, 1]))
        return (
            F.huber_loss(posterior.rsample(), y[:, 0])
            + kl_divergence(posterior, Normal(0, 1)).mean()
        )

    model, _, x, y = make_regression_problem()
    return model, loss, x, y


def make_distillation_problem():
    def loss(out, y):
        target = F.one_hot(y, 2) * 0.9 + 0.05
        divergence = F.kl_div(F.normalize(out).log_softmax(1), target, reduction="batchmean")
        return divergence + F.l1_loss(out, target) - Categorical(logits=out).entropy().mean()

    model, _, x, _ = make_regression_problem()
    return model, loss, x, tg.randint(2, (40,))


PROBLEMS = {
    "batch norm": lambda: make_regression_problem(nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2)),
    "cumulative average": lambda: make_regression_problem(
        nn.BatchNorm1d(8, momentum=None), nn.Tanh(), nn.LayerNorm(8)
    ),
    "activations": lambda: make_regression_problem(
        *(eval(source, dict(vars(nn))) for source in ACTIVATIONS.split())
    ),
    "characters": make_character_problem,
    "physics": lambda: (Oscillator(), nn.MSELoss(), tg.randn(40, 1), tg.zeros(40, 1)),
    "variational": make_variational_problem,
    "distilled": make_distillation_problem,
}


def train_with_fit(model, loss_fn, optimizer, x, y, compiled):
    tg.fit(model, loss_fn, optimizer, x, y, epochs=3, batch_size=16, compile=compiled)


def train_with_compile(model, loss_fn, optimizer, x, y, compiled):
    def step(x, y):
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        nn.utils.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()

    step = tg.compile(step) if compiled else step
    for start in range(0, 40, 10):
        step(x[start : start + 10], y[start : start + 10])


@pytest.mark.parametrize("train", [train_with_fit, train_with_compile])
@pytest.mark.parametrize("name", PROBLEMS)
def test_compiled_training_matches_eager(name, train):
    final_states = []
    for compiled in (True, False):
        tg.manual_seed(0)
        model, loss_fn, x, y = PROBLEMS[name]()
        train(model, loss_fn, optim.SGD(model.parameters(), 0.1, momentum=0.9), x, y, compiled)
        final_states.append([*model.state_dict().values(), tg.rand(1)])
    for pair in zip(*final_states, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("train", [train_with_fit, train_with_compile])
def test_state_created_at_first_step_matches_eager(train):
    final_states = []
    for compiled in (True, False):
        tg.manual_seed(0)
        model, loss_fn, x, y = make_regression_problem()
        optimizer = optim.Adam(model.parameters(), 0.1)
        optimizer.state.clear()
        train(model, loss_fn, optimizer, x, y, compiled)
        final_states.append([*model.parameters(), *optimizer.state[model[0].weight].values()])
    for pair in zip(*final_states, strict=True):
        assert_close(*pair)


def test_compiled_code_validates_indices_and_parameters():
    lookup = tg.compile(nn.Embedding(3, 2).requires_grad_(False))
    density = tg.compile(lambda scale: Normal(0, scale).entropy())
    lookup(tg.tensor([0, 2])), density(tg.ones(2))
    with pytest.raises(IndexError, match="index -1 is out of range"):
        lookup(tg.tensor([0, -1]))
    with pytest.raises(RuntimeError, match="scale must be above 0"):
        density(tg.zeros(2))
