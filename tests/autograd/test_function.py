"""`Function`, `jacobian` and `hessian`, `backward(inputs=)` and anomaly detection."""

import gc
import weakref

import pytest

import tinygrad_mlp as tg
from tests.autograd.oracle import assert_matches_pytorch, assert_tensors_close, values
from tests.compiler.differential import assert_close, assert_engine_agrees
from tinygrad_mlp.autograd import Function, gradcheck, gradgradcheck


def make_functions(lib):
    class Exp(lib.autograd.Function):
        @staticmethod
        def forward(x):
            return x.exp()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(output)

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    class MultipleOutputs(lib.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale, y):
            power, order = (x * scale).exp(), x.argsort()
            ctx.save_for_backward(x, None, y, power)
            ctx.scale = scale
            return power, order, (x * y).sum(0)

        @staticmethod
        def backward(ctx, power_grad, order_grad, sum_grad):
            x, _, y, power = ctx.saved_tensors
            y_grad = sum_grad * x if ctx.needs_input_grad[2] else None
            return power_grad * power * ctx.scale + sum_grad * y, None, y_grad

    class Reverse(lib.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, grad):
            return -grad

    class Double(lib.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    def double_in_place(x, y):
        z = x * y
        Double.apply(z)
        return z * z

    return {
        "saved output": lambda x, y: Exp.apply(x * y),
        "multiple outputs": lambda x, y: MultipleOutputs.apply(x, 0.5, y)[::2],
        "one of multiple outputs": lambda x, y: MultipleOutputs.apply(x, 0.5, y.detach())[2] ** 2,
        "returned input": lambda x, y: Reverse.apply(Reverse.apply(x)) * y,
        "in place": double_in_place,
    }


parametrize_functions = pytest.mark.parametrize("name", make_functions(tg))


def make_inputs():
    return [tg.tensor(values(3, 2, seed=seed), requires_grad=True) for seed in (0, 1)]


@parametrize_functions
def test_a_function_agrees_with_pytorch_to_the_third_derivative(torch, name):
    def run(lib, x, y):
        return make_functions(lib)[name](x, y)

    assert_matches_pytorch(torch, run, values(3, 2), values(3, 2, seed=1), order=3)


@pytest.mark.parametrize("name", ["saved output", "multiple outputs", "in place"])
def test_a_function_matches_finite_differences(name):
    assert gradcheck(make_functions(tg)[name], make_inputs()) and gradgradcheck(
        make_functions(tg)[name], make_inputs()
    )


@parametrize_functions
def test_a_function_and_its_second_derivative_run_on_the_engine(name):
    function, (x, y) = make_functions(tg)[name], make_inputs()

    def step():
        out = function(x + tg.rand(3, 2), y)
        out = sum(part.sum() for part in out)
        (gradient,) = tg.autograd.grad(out, x, create_graph=True)
        return [out, gradient, *tg.autograd.grad((gradient * x).sum(), x)]

    assert_engine_agrees(step)


def test_fit_trains_through_a_function_on_the_engine():
    def train_weight(compile):
        tg.manual_seed(0)
        model, function = tg.nn.Linear(2, 2), make_functions(tg)["saved output"]
        optimizer = tg.optim.SGD(model.parameters(), lr=0.1)
        x, y = tg.rand(8, 2), tg.rand(8, 2)
        tg.fit(
            model, lambda a, b: function(a, b).mean(), optimizer, x, y, epochs=5, compile=compile
        )
        return model.weight

    assert_close(train_weight(True), train_weight(False))


def test_saved_tensors_are_checked_freed_and_make_no_cycle():
    function, (x, y) = make_functions(tg)["saved output"], make_inputs()
    with pytest.raises(RuntimeError, match="inplace"):
        function(x, y).add_(1).sum().backward()
    total = function(x, y).sum()
    total.backward()
    with pytest.raises(RuntimeError, match="freed"):
        total.backward()
    gc.disable()
    try:
        node = weakref.ref(function(x, y).grad_fn)
        assert node() is None
    finally:
        gc.enable()


class Identity(Function):
    @staticmethod
    def forward(ctx, x, *others):
        return x.clone()

    @staticmethod
    @tg.autograd.function.once_differentiable
    def backward(ctx, grad):
        return tg.from_numpy(grad.detach().numpy())


def test_invalid_backward_raises_a_descriptive_error():
    x, y = make_inputs()
    with pytest.raises(RuntimeError, match=r"Identity\.backward returned 1 gradients for 2"):
        Identity.apply(x, y).sum().backward()
    (gradient,) = tg.autograd.grad((Identity.apply(x) ** 2).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        gradient.sum().backward()


def test_jacobian_and_hessian_agree_with_pytorch(torch):
    def run(lib, x, y):
        functional = lib.autograd.functional
        first = functional.jacobian(lambda a, b: (a.sin() @ b, a * a), (x, y), create_graph=True)
        second = functional.hessian(lambda a, b: (a @ b).tanh().sum(), (x, y), create_graph=True)
        zero_hessian = functional.hessian(lambda a: a.sum(), y)
        return *first[0], *first[1], *second[0], *second[1], zero_hessian

    assert_matches_pytorch(torch, run, values(2, 3), values(3))


def test_backward_fills_only_the_inputs_that_it_is_given():
    x, y = make_inputs()
    product = x * y
    (product * 2).sum().backward(inputs=[x, product])
    assert y.grad is None
    assert_tensors_close(x.grad, 2 * y)
    assert product.grad.unique().tolist() == [2]


def test_an_anomaly_names_the_op_and_the_line_that_produced_nan():
    x = tg.tensor([0.0, -1.0], requires_grad=True)
    with tg.autograd.detect_anomaly():
        for _ in range(12):  # enough repetitions to trigger any caching
            with pytest.raises(
                RuntimeError, match=r"(?s)came from log, at .*test_function.*x\.log"
            ):
                (x.log() ** 2).sum().backward()
        with pytest.raises(RuntimeError, match=r"(?s)SqrtBackward0.*gradient of sqrt.*root = "):
            root = x[0].sqrt()
            (root * 0).backward()
        x.exp().sum().backward()
    assert not tg.is_anomaly_enabled()
    (x.log() ** 2).sum().backward()
    assert x.grad.isnan().any()
