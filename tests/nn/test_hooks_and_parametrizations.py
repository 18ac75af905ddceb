"""Parts of `nn` that PyTorch's sample tables do not cover."""

import copy
import pickle
from operator import attrgetter

import pytest

import tinygrad_mlp as tg
from tests.autograd.oracle import assert_matches_pytorch, assert_tensors_close, values

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
WRAPPERS = [
    f"{prefix}{name}_norm"
    for prefix in ("", "parametrizations.")
    for name in ("weight", "spectral")
]


def train_wrapped_layer(lib, wrapper, wrap=lambda step: step, **options):
    lib.manual_seed(0)
    layer = attrgetter(wrapper)(lib.nn.utils)(lib.nn.Linear(3, 4), **options).double()
    optimizer, x = lib.optim.SGD(layer.parameters(), 0.1), lib.tensor(values(5, 3))

    @wrap
    def step():
        optimizer.zero_grad()
        (layer(x) * layer(x + 1)).mean().backward()
        optimizer.step()

    for _ in range(4):
        step()
    return layer, layer.eval()(x)


@pytest.mark.parametrize("options", [{}, {"dim": 1}, {"dim": None}])
@pytest.mark.parametrize("wrap", [lambda step: step, tg.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_normalized_weight_trains_as_in_pytorch(torch, wrapper, wrap, options):
    layer, output = train_wrapped_layer(tg, wrapper, wrap, **options)
    expected_layer, expected_output = train_wrapped_layer(torch, wrapper, **options)
    assert list(layer.state_dict()) == list(expected_layer.state_dict())
    assert_tensors_close(output, expected_output, 1e-5, 1e-6)
    for pair in zip(layer.state_dict().values(), expected_layer.state_dict().values()):
        assert_tensors_close(*pair, 1e-5, 1e-6)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_normalized_layer_can_be_copied(wrapper):
    layer, output = train_wrapped_layer(tg, wrapper)
    for duplicate in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert duplicate(tg.tensor(values(5, 3))).equal(output)


@pytest.mark.parametrize("is_tracked", [False, True])
def test_full_backward_hook_matches_pytorch(torch, is_tracked):
    def run(lib, x):
        def hook(module, grad_input, grad_output):
            seen.extend(grad for grad in (*grad_input, *grad_output) if grad is not None)
            return (grad_input[0] * 2, grad_input[1]) if grad_input[0] is not None else None

        seen, layer = [], lib.nn.Bilinear(3, 3, 3).double()
        handle = layer.register_full_backward_hook(hook)
        layer(layer(x.requires_grad_(is_tracked), x.detach()), x.detach()).sum().backward()
        handle.remove()
        layer(x, x).sum().backward()
        return *seen, layer.weight.grad

    assert_matches_pytorch(torch, run, values(2, 3), order=0)


@pytest.mark.parametrize("arguments", [(), (0, 0.02), (0.5, 1, 1, 1.5), (0, 1, -0.1, 0.2)])
def test_trunc_normal_matches_pytorch(torch, arguments):
    def run(lib):
        return lib.nn.init.trunc_normal_(lib.empty(20, 9), *arguments), lib.rand(1)

    assert_matches_pytorch(torch, run, order=0)


@pytest.mark.parametrize("hard", [False, True])
def test_gumbel_softmax_matches_pytorch(torch, hard):
    assert_matches_pytorch(
        torch, lambda lib, x: lib.nn.functional.gumbel_softmax(x, 0.5, hard), values(4, 5)
    )


def test_attention_gives_zeros_for_a_fully_masked_row(torch):
    def run(lib, x):
        mask = lib.ones(3, 3).tril(-1).bool()
        return lib.nn.functional.scaled_dot_product_attention(x, x.cos(), x.sin(), mask)

    assert_matches_pytorch(torch, run, values(2, 3, 4))


def test_containers_match_pytorch(torch):
    def describe(lib):
        table = lib.nn.ParameterDict({key: lib.ones(2, 3) for key in "ba"})
        table["c"] = lib.nn.Parameter(lib.ones(1))
        table.pop("b")
        model = lib.nn.Sequential(lib.nn.Tanh()) + lib.nn.Sequential(lib.nn.ReLU6(), lib.nn.GLU())
        return repr(table), list(table.state_dict()), "a" in table, len(table), repr(model)

    assert describe(tg) == describe(torch)
