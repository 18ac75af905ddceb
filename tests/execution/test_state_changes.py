"""An eager and a compiled training run stay equal, whatever is changed between their steps."""

import contextlib
import types

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import tinygrad_mlp as tg
from tests.compiler.differential import assert_close
from tinygrad_mlp import nn, optim

GAIN = 1.0
factors = st.sampled_from([0.0, 0.5, 1, 1.5])


def apply_gain(x):
    return x * GAIN


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(3, 5), nn.Dropout(0.25), nn.Linear(5, 2)
        self.activation, self.scale = nn.Tanh(), 1.0

    def forward(self, x):
        return self.last(self.drop(apply_gain(self.activation(self.first(x))))) * self.scale


class TrainingRun:
    def __init__(self, decorate):
        self.generator = tg.Generator().manual_seed(0)
        with tg.random.use_generator(self.generator):
            model = self.model = Net().double()
        optimizer = self.optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
        config = self.config = {"loss": types.SimpleNamespace(weights=[1.0, 1.0]), "zero": True}
        shift = 0.0

        def step(x, y, weight):
            if config["zero"]:
                optimizer.zero_grad()
            out = model(x) + shift
            loss = ((out - y).tanh() ** 2).mean() * config["loss"].weights[1] * weight
            loss.backward()
            optimizer.step()
            return {"loss": loss, "out": out}

        def set_shift(value):
            nonlocal shift
            shift = value

        self.step, self.set_shift, self.predict = decorate(step), set_shift, decorate(model)
        self.results = []


class TrainingRunMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.runs = [TrainingRun(lambda function: function), TrainingRun(tg.compile)]
        self.rows, self.weight = 4, 1.0
        self.data_generator = tg.Generator().manual_seed(1)

    def teardown(self):
        global GAIN
        GAIN = 1.0

    @contextlib.contextmanager
    def step_after_edit(self):
        yield self.runs
        x, y = (
            tg.randn(self.rows, n, dtype=tg.float64, generator=self.data_generator) for n in (3, 2)
        )
        for run in self.runs:
            with tg.random.use_generator(run.generator):
                run.results += run.step(x, y, self.weight).values()
                with tg.no_grad():
                    run.results.append(run.predict(x))

    def apply_edit(self, edit):
        with self.step_after_edit() as runs:
            for run in runs:
                edit(run)

    @rule(name=st.sampled_from(["lr", "momentum", "weight_decay", "dampening"]), value=factors)
    def set_hyperparameter(self, name, value):
        self.apply_edit(lambda run: run.optimizer.param_groups[0].update({name: value / 10}))

    @rule(value=factors)
    def set_closure_variable(self, value):
        self.apply_edit(lambda run: run.set_shift(value))

    @rule(value=factors)
    def set_global(self, value):
        global GAIN
        with self.step_after_edit():
            GAIN = value

    @rule(value=factors)
    def set_module_attributes(self, value):
        self.apply_edit(lambda run: setattr(run.model, "scale", value))
        self.apply_edit(lambda run: setattr(run.model.drop, "p", value / 2))

    @rule(layer_class=st.sampled_from([nn.Tanh, nn.Sigmoid]))
    def replace_layer(self, layer_class):
        self.apply_edit(lambda run: setattr(run.model, "activation", layer_class()))

    @rule(value=factors)
    def set_config_item(self, value):
        self.apply_edit(lambda run: run.config["loss"].weights.__setitem__(1, value))

    @rule(zero=st.booleans())
    def set_accumulation(self, zero):
        self.apply_edit(lambda run: run.config.update(zero=zero))

    @rule(to_none=st.booleans())
    def zero_grads(self, to_none):
        self.apply_edit(lambda run: run.optimizer.zero_grad(to_none))

    @rule(training=st.booleans())
    def set_mode(self, training):
        self.apply_edit(lambda run: run.model.train(training))

    @rule(frozen=st.booleans())
    def freeze_layer(self, frozen):
        self.apply_edit(lambda run: run.model.first.requires_grad_(not frozen))

    @rule()
    def load_weights(self):
        weights = Net().double().state_dict()
        self.apply_edit(lambda run: run.model.load_state_dict(weights))

    @rule()
    def rebind_data(self):
        self.apply_edit(
            lambda run: setattr(run.model.last.bias, "data", run.model.last.bias.data / 2)
        )

    @rule(value=factors)
    def register_hooks(self, value):
        self.apply_edit(lambda run: run.model.last.register_forward_hook(lambda *a: a[2] + value))
        self.apply_edit(lambda run: run.model.last.bias.register_hook(lambda grad: grad * value))

    @rule(seed=st.integers(0, 3))
    def set_seed(self, seed):
        self.apply_edit(lambda run: run.generator.manual_seed(seed))

    @rule(rows=st.sampled_from([1, 4, 9]), weight=st.sampled_from([0.0, 0.5, 1.0]))
    def set_arguments(self, rows, weight):
        with self.step_after_edit():
            self.rows, self.weight = rows, weight

    @rule()
    def retain_grads(self):
        self.apply_edit(lambda run: run.results.extend(p.grad for p in run.model.parameters()))

    @invariant()
    def assert_runs_equal(self):
        eager, compiled = self.runs
        for actual, expected in zip(compiled.model.parameters(), eager.model.parameters()):
            assert_close(actual, expected)
        for actual, expected in zip(compiled.results, eager.results, strict=True):
            assert_close(actual, expected)


TestTrainingRuns = TrainingRunMachine.TestCase
TestTrainingRuns.settings = settings(max_examples=25, stateful_step_count=12)


def _replace_state(model, optimizer):
    optimizer.state[model.weight]["momentum_buffer"] = tg.ones(1, 2)


def _switch_momentum_off_and_on(_, optimizer):
    group = optimizer.param_groups[0]
    momentum = group["momentum"]
    group.update(lr=0.03, momentum=0)
    yield
    group["momentum"] = momentum


def _replace_bias(model, optimizer):
    model.bias = optimizer.param_groups[0]["params"][1] = nn.Parameter(tg.ones(1))


def _replace_hooks(model, _):
    model._forward_hooks = {0: lambda m, args, out: out * 2}


# An edit that is a generator resumes after the next step.
EDITS = {
    "momentum off and on": _switch_momentum_off_and_on,
    "hooks replaced": _replace_hooks,
    "state cleared": lambda _, optimizer: optimizer.state.clear(),
    "parameter replaced": _replace_bias,
    "converted": lambda model, _: model.double(),
    "attribute of a tensor": lambda model, _: setattr(model.weight, "mask", 0.0),
    "data": lambda model, _: setattr(model.weight, "data", tg.ones(1, 2)),
    "frozen": lambda model, _: model.bias.requires_grad_(False),
    "detached": lambda model, _: model.bias.detach_(),
    "gradient hook": lambda model, _: model.weight.register_hook(lambda grad: grad * 3),
    "forward hook": lambda model, _: model.register_forward_hook(lambda m, args, out: out * 2),
    "state entry": _replace_state,
    "state data": lambda model, optimizer: setattr(
        optimizer.state[model.weight]["momentum_buffer"], "data", tg.ones(1, 2)
    ),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edit_is_detected_on_the_fast_path(edit):
    results = []
    for decorate in (lambda step: step, tg.compile):
        tg.manual_seed(0)
        model, x = tg.nn.Linear(2, 1), tg.tensor([[1.0, 2.0]])
        optimizer = tg.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

        @decorate
        def step(x, model=model, optimizer=optimizer):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            if hasattr(model.weight, "mask"):
                model.weight.grad *= model.weight.mask
            optimizer.step()

        remaining_edits = None
        for step_index in range(12):
            if step_index == 7:
                remaining_edits = edit(model, optimizer)
            if isinstance(remaining_edits, types.GeneratorType):
                next(remaining_edits, None)
            step(x.to(model.weight.dtype))
        results.append([*model.weight.flatten().tolist(), model.bias.item()])
    assert results[1] == pytest.approx(results[0], rel=1e-5)


def test_order_of_a_module_dict_is_guarded():
    layers, x = nn.ModuleDict({"first": nn.ReLU(), "second": nn.Sigmoid()}), tg.tensor([-1.0])
    chain = tg.compile(lambda x: _apply_layers(layers, x))
    assert [chain(x).item() for _ in range(5)] == [0.5] * 5
    layers["first"] = layers.pop("first")
    assert_close(chain(x), x.sigmoid())


def _apply_layers(layers, x):
    for layer in layers.values():
        x = layer(x)
    return x


def test_step_may_set_modes_and_freeze_layers():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Dropout(1.0)), tg.ones(1, 2)

    @tg.compile
    def train(x):
        return model.train().requires_grad_(True)(x).detach()

    @tg.compile
    def score(x):
        return model.eval().requires_grad_(False)(x)

    for _ in range(6):
        assert train(x).tolist() == [[0, 0]]
        assert model[1].training and model[0].bias.requires_grad
        assert_close(score(x), model[0](x))
        assert not (model[1].training or model[0].bias.requires_grad)
    assert (train.traces, score.traces) == (2, 1)
