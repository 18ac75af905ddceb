"""The backward pass, grad modes, and regressions that are common in autograd libraries."""

import gc
import threading
import weakref

import numpy as np
import pytest

import tinygrad_mlp as tg


def make_leaf(value):
    return tg.tensor(value, requires_grad=True)


@pytest.fixture
def disable_gc():
    gc.disable()
    yield
    gc.enable()


def test_paths_through_a_shared_node_add():
    a = make_leaf(1.0)
    b = a + a
    (b + b).backward()
    assert a.grad.item() == 4


def test_a_second_backward_names_retain_graph():
    x = make_leaf(3.0)
    y = x * x
    y.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.backward()
    assert x.grad.item() == 6


def test_with_retain_graph_leaves_accumulate_and_inner_nodes_do_not():
    x = make_leaf(3.0)
    y = (x * x) * 2
    y.backward(retain_graph=True)
    y.backward()
    assert x.grad.item() == 24


def test_a_chain_of_100_000_ops_runs_and_is_freed(disable_gc):
    x = make_leaf(0.0)
    y = x + 1
    first = weakref.ref(y.grad_fn)
    for _ in range(99_999):
        y = y + 1
    y.backward()
    assert (y.item(), x.grad.item()) == (100_000, 1)
    del y
    assert first() is None


def test_a_tensor_used_directly_and_through_a_sum():
    x, y = make_leaf(1.0), make_leaf(1.0)
    (x / (x + y)).backward()
    assert (x.grad.item(), y.grad.item()) == (0.25, -0.25)


def test_no_two_gradients_share_memory():
    x, y, seed = make_leaf([1.0, 2.0]), make_leaf([1.0, 2.0]), tg.ones(2)
    (x + y).backward(seed)
    x.grad.zero_()
    assert y.grad.tolist() == seed.tolist() == [1, 1]


@pytest.mark.parametrize(
    "loss",
    ["(x + y) * w", "(x.T + y.T) * w", "(x.clone() + y.view(2, 2)) * w", "x * w + y * w", "x + y"],
)
@pytest.mark.parametrize("has_hooks", [False, True])
def test_gradients_do_not_alias_on_repeated_backward_passes(loss, has_hooks):
    known_tensors = [w := tg.ones(2, 2)]
    for _ in range(20):  # enough for the backward pass to be cached
        x, y = make_leaf([[1.0, 2.0]] * 2), make_leaf([[3.0, 4.0]] * 2)
        if has_hooks:
            x.register_hook(known_tensors.append)
            y.register_hook(lambda grad: w)
        eval(loss, {"x": x, "y": y, "w": w}).sum().backward()
        for grad in (x.grad, y.grad):
            assert not any(
                np.shares_memory(grad.numpy(), tensor.numpy()) for tensor in known_tensors
            )
            known_tensors.append(grad)


@pytest.mark.parametrize(
    "mutate", [lambda h: h.add_(1), lambda h: h.detach()[:1].zero_(), lambda h: h.__setitem__(0, 1)]
)
def test_changing_a_saved_tensor_is_an_error_that_names_the_op(mutate):
    hidden = make_leaf([1.0, 2.0]).tanh()
    loss = hidden.sum()
    mutate(hidden)
    with pytest.raises(RuntimeError, match="gradient of tanh"):
        loss.backward()


def test_changing_a_tensor_that_no_rule_reads_is_allowed():
    x = make_leaf([1.0, 2.0])
    out = x * 3
    out += 1
    out.sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_a_leaf_changes_in_place_only_under_no_grad():
    p = same = make_leaf([1.0])
    with pytest.raises(RuntimeError, match="no_grad"):
        p -= 1
    with tg.no_grad():
        p -= 1
    p.data += 5
    assert p is same and p.is_leaf and p.requires_grad and p.tolist() == [5]


def test_a_repeated_index_adds_its_gradients():
    x = make_leaf([1.0, 2.0])
    x[[0, 0]].sum().backward()
    assert x.grad.tolist() == [2, 0]


@pytest.mark.parametrize(
    ("function", "first", "second"),
    [
        (lambda a, b: a * b.float(), (4, 1), (1, 4)),
        (lambda a, b: a * b, (4, 1), (1, 4)),
        (lambda a, b: a @ b.float(), (3, 3), (3,)),
        (lambda a, b: a @ b.float(), (2, 2, 2), (2, 2)),
        (lambda a, b: a.sum(-2) + b.mean(-1), (2, 3), (3, 2)),
    ],
)
def test_each_gradient_has_its_inputs_shape_and_dtype(function, first, second):
    inputs = tg.ones(first, requires_grad=True), tg.ones(second).double().requires_grad_()
    function(*inputs).sum().backward()
    for tensor in inputs:
        assert (tensor.grad.shape, tensor.grad.dtype) == (tensor.shape, tensor.dtype)


@pytest.mark.parametrize(
    ("function", "gradient"),
    [
        (lambda t: np.ones(2) * t, 1),
        (lambda t: np.ones(2) - t, -1),
        (lambda t: np.float64(2) * t, 2),
        (lambda t: t * np.float64(2), 2),
        (lambda t: np.eye(2) @ t, 1),
        (lambda t: t * tg.tensor(2, dtype=tg.float64), 2),
    ],
)
def test_numpy_operands_and_scalars_give_a_tracked_float32_tensor(function, gradient):
    t = make_leaf([1.0, 2.0])
    out = function(t)
    out.sum().backward()
    assert out.dtype is tg.float32 and t.grad.tolist() == [gradient] * 2


def test_integers_cannot_require_grad():
    with pytest.raises(RuntimeError, match="Only float"):
        make_leaf([1, 2])


def test_the_previous_grad_mode_returns_after_nesting_and_after_an_exception():
    with tg.no_grad():
        with tg.no_grad():
            pass
        with pytest.raises(ZeroDivisionError), tg.enable_grad():
            assert tg.is_grad_enabled()
            raise ZeroDivisionError
        assert not tg.is_grad_enabled()
    assert tg.is_grad_enabled()


def test_each_thread_has_its_own_grad_mode():
    results = []
    with tg.no_grad():
        thread = threading.Thread(target=lambda: results.append((make_leaf(1.0) * 2).requires_grad))
        thread.start()
        thread.join()
        assert not tg.is_grad_enabled()
    assert results == [True]


def test_stored_losses_hold_no_activations_and_no_cycles(disable_gc):
    weight, losses, activations = make_leaf([1.0, 2.0]), [], []
    for _ in range(1000):
        hidden = (weight * 2).tanh()
        activations.append(weakref.ref(hidden.array))
        losses.append((hidden * hidden).sum())
        losses[-1].backward()
    del hidden
    assert all(reference() is None for reference in activations)
    nodes = [weakref.ref(loss.grad_fn) for loss in losses]
    losses.clear()
    assert all(reference() is None for reference in nodes)


def test_grad_twice_and_then_backward_gives_a_third_derivative():
    x = make_leaf(2.0)
    (first,) = tg.autograd.grad(x**4, x, create_graph=True)
    (second,) = tg.autograd.grad(first, x, create_graph=True)
    assert x.grad is None
    second.backward()
    assert (first.item(), second.item(), x.grad.item()) == (32, 48, 48)


def test_grad_of_an_unused_input_is_an_error_unless_allowed():
    x, unused = make_leaf(2.0), make_leaf(1.0)
    with pytest.raises(RuntimeError, match="allow_unused"):
        tg.autograd.grad(x * x, [x, unused])
    assert tg.autograd.grad(x * x, [x, unused], allow_unused=True)[1] is None


def test_hooks_and_retain_grad_see_inner_gradients():
    x = make_leaf(1.0)
    inner = x * 2
    inner.retain_grad()
    x.register_hook(lambda grad: grad * 10)
    x.register_hook(lambda grad: grad * 7).remove()
    (inner * 3).backward()
    assert (inner.grad.item(), x.grad.item()) == (3, 60)


def test_backward_needs_a_tracked_scalar():
    with pytest.raises(RuntimeError, match="scalar"):
        (make_leaf([1.0, 2.0]) * 2).backward()
    with pytest.raises(RuntimeError, match="does not require grad"):
        tg.ones(()).backward()


@pytest.mark.parametrize("source", ["seed", "hook", "hook view", "sibling"])
def test_grad_shares_no_memory_with_a_gradient_that_is_still_referenced(source):
    x, y = tg.ones(3, requires_grad=True), tg.ones(3, requires_grad=True)
    seed, kept = tg.ones(3), []
    if source == "seed":
        x.backward(seed)
        kept.append(seed)
    elif source == "sibling":
        ((x + y) * 1).backward(seed)
        kept.append(y.grad)
    else:
        x.register_hook(lambda grad: kept.append(grad.detach() if source == "hook" else grad[:]))
        (x * 1).backward(seed)
    x.grad.zero_()
    assert kept[0].tolist() == [1, 1, 1]


def test_freed_graph_does_not_keep_the_base_of_a_batch():
    weight, rows = tg.ones(2, requires_grad=True), tg.ones(10_000, 2)
    loss, memory = (rows[:3] * weight).sum(), weakref.ref(rows.array)
    loss.backward()
    del rows
    assert memory() is None
    assert loss.item() == 6
