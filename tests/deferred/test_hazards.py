"""A deferred and an eager copy of a training loop stay equal, whatever happens inside a step."""

import contextlib
import copy
import os
import pickle
import threading

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import tinygrad_mlp as tg
from tinygrad_mlp import nn, optim
from tinygrad_mlp.nn import functional as F
from tinygrad_mlp.runtime.eager_kernels import KernelInterpreter

pytestmark = pytest.mark.usefixtures("low_thresholds")


class Square(tg.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, grad):
        return 2 * grad * context.saved_tensors[0]


def read_in_thread(loop):
    thread = threading.Thread(target=lambda: loop.log(loop.latest.tolist()))
    thread.start()
    thread.join()


def write_through_numpy(loop):
    loop.host_inputs[0] += 0.25


def write_weight_through_numpy(loop):
    loop.host_weight[0] *= 0.5


def update_by_hand(loop):
    with tg.no_grad():
        for param in loop.model.parameters():
            param -= 0.01 * (param if param.grad is None else param.grad)


def predict(loop, row_count):
    with tg.no_grad():
        loop.log(loop.model(loop.inputs[:row_count]).argmax(1).tolist())


def scale_in_place(loop):
    loop.latest *= 1.5


def scale_view_in_place(loop):
    loop.latest.view(-1)[:1] *= 0.5


def add_penalty(loop):
    loop.latest = loop.latest + loop.step_count * 1e-3 * loop.model[0].weight.T.square().sum()


def add_gradient_penalty(loop):
    weight = loop.model[0].weight
    (grad,) = tg.autograd.grad(loop.latest.sum(), weight, create_graph=True)
    loop.latest = loop.latest + 0.01 * grad.square().sum()


def set_latest(function):
    return lambda loop: setattr(loop, "latest", function(loop.latest))


def keep(function):
    return lambda loop: loop.kept.append(function(loop.latest))


def write_reshaped_product(loop):
    """Whether `reshape` copies, and so whether the product changes, depends on the layout."""
    layouts = loop.inputs[:3, :2].clone(), loop.inputs[:2].t(), loop.inputs[::2, :2]
    product = layouts[loop.step_count // 2 % 3] * loop.model[0].bias[:2]
    product.reshape(-1).mul_(2)
    loop.latest = loop.latest + product.sum()


def change_default_dtype(loop):
    thirds = loop.latest.argmax() / 3
    tg.set_default_dtype(tg.float64)
    loop.kept += thirds, loop.latest.argmax() / 3
    tg.set_default_dtype(tg.float32)


def detect_anomaly(loop):
    with tg.autograd.detect_anomaly():
        loop.latest = loop.latest * 1


HAZARDS = {
    "item": lambda loop: loop.log(loop.latest.sum().item()),
    "branch": lambda loop: loop.log(bool(loop.latest.mean() > 0)),
    "tolist": lambda loop: loop.log(loop.latest.tolist()),
    "print": lambda loop: loop.log(repr(loop.latest).partition("grad_fn")[2]),
    "format": lambda loop: loop.log(float(f"{loop.latest.sum():.12f}")),
    "numpy": lambda loop: loop.log(loop.latest.detach().numpy().tolist()),
    "metadata": lambda loop: loop.log([type(t := loop.latest) is tg.Tensor, t.is_leaf, t.ndim]),
    "keep": keep(lambda tensor: tensor),
    "keep detached": keep(lambda tensor: tensor.detach()),
    "keep data": keep(lambda tensor: tensor.data),
    "keep view": keep(lambda tensor: tensor.reshape(-1)[:1]),
    "keep metric": keep(lambda tensor: tensor.flatten().max(0).values * 2),
    "keep second pass": lambda loop: loop.kept.append(loop.model(loop.inputs[:2]).tanh()),
    "write hidden": lambda loop: loop.activation is not None and loop.activation.mul_(0.5),
    "keep copy": keep(copy.copy),
    "keep transposed": keep(lambda tensor: tensor.t() * 2),
    "pickle": keep(lambda tensor: pickle.loads(pickle.dumps(tensor.detach()))),
    "keep gradient": lambda loop: loop.kept.append(loop.model[0].weight.grad),
    "keep weight view": lambda loop: loop.kept.append(loop.model[0].weight.t()),
    "write kept": lambda loop: (
        loop.kept and loop.kept[-1] is not None and loop.kept[-1].data.mul_(0.5)
    ),
    "differentiate kept": lambda loop: (
        loop.kept and loop.kept[-1] is not None and loop.kept[-1].sum().backward()
    ),
    "thread": read_in_thread,
    "write input": lambda loop: loop.inputs.mul_(0.9),
    "write input through numpy": write_through_numpy,
    "write weight through numpy": write_weight_through_numpy,
    "write weight data": lambda loop: loop.model[2].weight.data.mul_(0.9),
    "replace weight data": lambda loop: setattr(
        loop.model[2].weight, "data", loop.model[2].weight.data * 0.9
    ),
    "update by hand": update_by_hand,
    "extra step": lambda loop: loop.optimizer.step(),
    "load": lambda loop: loop.model.load_state_dict(loop.initial_state),
    "freeze": lambda loop: loop.model[0].bias.requires_grad_(not loop.model[0].bias.requires_grad),
    "clip": lambda loop: loop.log(nn.utils.clip_grad_norm_(loop.model.parameters(), 0.1).item()),
    "rate": lambda loop: loop.optimizer.param_groups[0].update(lr=loop.step_count % 3 / 100),
    "predict": lambda loop: predict(loop, 4),
    "predict one row": lambda loop: predict(loop, 1),
    "in place": scale_in_place,
    "in place activation": set_latest(lambda tensor: F.leaky_relu(tensor, 0.1, inplace=True)),
    "in place on view": scale_view_in_place,
    "write detached": lambda loop: loop.latest.detach().mul_(0.5),
    "changing float": add_penalty,
    "second derivative": add_gradient_penalty,
    "dropout": set_latest(lambda tensor: F.dropout(tensor.t(), 0.25).t()),
    "noise": set_latest(lambda tensor: tensor + 0.1 * tg.randn_like(tensor)),
    "batch norm": lambda loop: loop.stage == "hidden" and set_latest(loop.norm)(loop),
    "sample": lambda loop: loop.log(loop.latest.flatten().softmax(0).multinomial(1).item()),
    "function": set_latest(lambda tensor: Square.apply(tensor).tanh()),
    "hook": lambda loop: loop.latest.register_hook(lambda grad: grad * 0.5),
    "retain grad": lambda loop: (loop.latest.retain_grad(), loop.kept.append(loop.latest)),
    "retain graph": lambda loop: loop.latest.sum().backward(retain_graph=True),
    "backward with gradient": lambda loop: loop.latest.backward(tg.full_like(loop.latest, -0.5)),
    "extra backward": lambda loop: loop.latest.sum().backward(),
    "second loss": lambda loop: loop.model[2](loop.inputs.repeat(1, 2)[:, :5]).sum().backward(),
    "input layout": write_reshaped_product,
    "default dtype": change_default_dtype,
    "compiled write": lambda loop: loop.compiled_decay(),
    "aliased gradient": lambda loop: setattr(
        loop.model[0].bias, "grad", loop.model[0].weight.data[:, 0]
    ),
    "optimizer state": lambda loop: loop.kept.append(
        loop.optimizer.state[loop.model[0].bias]["momentum_buffer"] * loop.model[0].bias
    ),
    "anomaly": detect_anomaly,
    "bad label": lambda loop: loop.labels.fill_(7 if loop.step_count % 4 == 3 else 1),
    "compile": lambda loop: loop.log(loop.compiled_sum(loop.latest.detach()).item()),
}
STAGES = ("start", "hidden", "logits", "loss", "backward", "step")


class Loop:
    def __init__(self, is_deferred):
        self.is_deferred, self.generator = is_deferred, tg.Generator().manual_seed(0)
        with tg.random.use_generator(self.generator):
            self.model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4)).double()
        self.norm = nn.BatchNorm1d(5).double()
        self.optimizer = optim.SGD(self.model.parameters(), lr=0.02, momentum=0.5)
        self.initial_state = copy.deepcopy(self.model.state_dict())
        self.host_inputs = np.random.default_rng(0).normal(size=(6, 3))
        self.host_weight = self.model[0].weight.detach().numpy()
        self.inputs, self.labels = tg.from_numpy(self.host_inputs), tg.tensor([0, 1, 2, 3, 0, 1])
        self.compiled_sum = tg.compile(tg.sum)
        weight = self.model[2].weight
        self.compiled_decay = tg.compile(lambda: weight.data.mul_(0.9))
        self.records, self.kept, self.step_count = [], [], 0
        self.latest, self.activation = self.model[0].bias * 1, None

    def log(self, value):
        self.records.append(value)

    def run_steps(self, hazards, count, row_count, clears_grads):
        interpreter = contextlib.nullcontext() if self.is_deferred else KernelInterpreter()
        with interpreter, tg.random.use_generator(self.generator):
            for _ in range(count):
                self.step_count += 1
                try:
                    self.run_step(hazards, row_count, clears_grads)
                except (RuntimeError, IndexError, ValueError) as error:
                    self.log(f"{self.stage}: {error}"[:40])
                del self.kept[:-3]

    def run_step(self, hazards, row_count, clears_grads):
        def pass_stage(name, tensor=None):
            self.stage, self.latest = name, self.latest if tensor is None else tensor
            for stage, hazard in hazards:
                if stage == name:
                    HAZARDS[hazard](self)
            return self.latest

        if clears_grads:
            self.optimizer.zero_grad()
        pass_stage("start")
        hidden = pass_stage("hidden", self.model[0](self.inputs[:row_count]))
        self.activation = hidden.tanh() if any("write hidden" in pair for pair in hazards) else None
        activation = hidden.tanh() if self.activation is None else self.activation
        logits = self.model[2](activation)
        del hidden, activation
        logits = pass_stage("logits", logits)
        pass_stage("loss", F.cross_entropy(logits, self.labels[:row_count])).backward()
        pass_stage("backward")
        self.optimizer.step()
        pass_stage("step")

    def get_state(self):
        tensors = [*self.model.parameters(), *self.norm.buffers(), *self.kept]
        tensors = [tensor for tensor in tensors if tensor is not None]
        flags = [tensor.requires_grad for tensor in tensors]
        tensors += [tensor.grad for tensor in tensors]
        return [self.records, flags, [t if t is None else t.tolist() for t in tensors]]


def assert_equal_to_rounding(actual, expected):
    if isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected), (actual, expected)
        for pair in zip(actual, expected):
            assert_equal_to_rounding(*pair)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-7, abs=1e-9, nan_ok=True)
    else:
        assert actual == expected


@pytest.mark.parametrize("hazard", HAZARDS)
@pytest.mark.parametrize("is_occasional", [False, True], ids=["every step", "once"])
def test_single_hazard_matches_eager(hazard, is_occasional):
    for stage in STAGES:
        tg.manual_seed(0)
        deferred, eager = Loop(is_deferred=True), Loop(is_deferred=False)
        for loop in (deferred, eager):
            loop.run_steps([], 3, 4, True)
            loop.run_steps([(stage, hazard)], 1 if is_occasional else 6, 4, True)
            loop.run_steps([], 1, 4, True)
        assert_equal_to_rounding(deferred.get_state(), eager.get_state())
    assert "backward passes" in tg.explain_deferred_execution()


@pytest.mark.parametrize("hazard", HAZARDS)
@pytest.mark.parametrize("interrupted_stage", ["hidden", "logits"])
def test_hazard_after_an_interrupted_graph_matches_eager(hazard, interrupted_stage):
    tg.manual_seed(0)
    deferred, eager = Loop(is_deferred=True), Loop(is_deferred=False)
    for loop in (deferred, eager):
        loop.run_steps([(interrupted_stage, "numpy")], 5, 4, True)
        for stage in STAGES[2:5]:
            loop.run_steps([(interrupted_stage, "numpy"), (stage, hazard)], 2, 4, True)
    assert_equal_to_rounding(deferred.get_state(), eager.get_state())
    assert "parts of backward passes" in tg.explain_deferred_execution()


class LoopPair(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        tg.manual_seed(0)
        self.loops = Loop(is_deferred=True), Loop(is_deferred=False)

    @rule(
        hazards=st.lists(
            st.tuples(st.sampled_from(STAGES), st.sampled_from(list(HAZARDS))), max_size=4
        ),
        count=st.sampled_from([1, 5]),
        row_count=st.sampled_from([4, 4, 6]),
        clears_grads=st.sampled_from([True, True, False]),
    )
    def train(self, hazards, count, row_count, clears_grads):
        for loop in self.loops:
            loop.run_steps(hazards, count, row_count, clears_grads)
        assert_equal_to_rounding(self.loops[0].records, self.loops[1].records)

    def teardown(self):
        assert_equal_to_rounding(*(loop.get_state() for loop in self.loops))


def test_interleaved_hazards_match_eager():
    example_count = int(os.environ.get("GRAPHS", 60))
    run_state_machine_as_test(
        LoopPair, settings=settings(max_examples=example_count, stateful_step_count=5)
    )
