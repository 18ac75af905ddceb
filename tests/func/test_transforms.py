"""The transforms against `torch.func`, with `compile` and in plain loops."""

import numpy as np
import pytest

import tinygrad_mlp as tg
from tinygrad_mlp import func
from tinygrad_mlp.tracing.pytree import flatten_tree


def make_model(lib):
    nn = lib.nn
    lib.manual_seed(1)
    return nn.Sequential(nn.Linear(3, 5), nn.LogSoftmax(-1), nn.Tanh(), nn.Linear(5, 2)).double()


def compute_row_grads(lib, f, model, x):
    def compute_loss(params, row, label):
        return lib.nn.functional.cross_entropy(f.functional_call(model, params, row), label)

    params = {name: param.detach() for name, param in model.named_parameters()}
    return f.vmap(f.grad_and_value(compute_loss), (None, 0, 0))(params, x, (x[:, 0] > 0).long())


def differentiate_laplacian(lib, f, model, x):
    hessians = f.vmap(f.hessian(lambda row: model(row).square().sum()))(x)
    loss = hessians.diagonal(0, 1, 2).sum(1).square().mean()
    return hessians, lib.autograd.grad(loss, list(model.parameters()))


def differentiate_adaptation(lib, f, model, x):
    def compute_loss(params, rows):
        return f.functional_call(model, params, (rows,)).square().mean()

    def compute_adapted_loss(params, rows):
        grads = f.grad(compute_loss)(params, rows)
        return compute_loss({name: params[name] - 0.1 * grads[name] for name in params}, rows)

    def compute_mean_loss(params):
        return f.vmap(compute_adapted_loss, (None, 0))(params, x.reshape(2, 2, 3)).mean()

    return f.grad(compute_mean_loss)(dict(model.named_parameters()))


def differentiate_ensemble(lib, f, model, x):
    state = f.stack_module_state([model, make_model(lib)])
    out = f.vmap(lambda params, buffers: f.functional_call(model, (params, buffers), x))(*state)
    return out, lib.autograd.grad(out.sin().sum(), list(state[0].values()))


def differentiate_writes(lib, f, model, x):
    def write_row(row):
        out = lib.zeros_like(row)
        out[1:] = model(row)
        out[:2].mul_(row[2])
        out[lib.tensor([0, 2])] += row.detach()[:2] * 2
        return out.relu_() + row.sum()

    out = f.vmap(write_row)(x)
    return out, lib.autograd.grad(out.sum(), model[0].weight), f.vmap(f.jacrev(write_row))(x)


def differentiate_custom_function(lib, f, model, x):
    class SquareAndSine(lib.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: (x * x, x.sin()))
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))

        @staticmethod
        def backward(ctx, first, second):
            return first * 2 * ctx.saved_tensors[0] + second * ctx.saved_tensors[0].cos()

    def compute_product(row):
        return lib.dot(*SquareAndSine.apply(model(row)))

    total = f.vmap(compute_product)(x).sum() + f.vmap(f.grad(compute_product))(x).sum()
    return lib.autograd.grad(total, model[0].weight)


def compute_pair(a, b):
    return {"product": a.sin() @ b["right"], "sum": a.sum()}


def compute_vjp(lib, f, model, x):
    out, pull_back = f.vjp(compute_pair, x, {"right": x.T})
    return out, pull_back({"product": out["product"].cos(), "sum": out["sum"]})


def compute_functional_products(lib, f, model, x):
    functional, a, b = lib.autograd.functional, x[0], x[1]
    pair, scalar = (lambda a, b: (a * b.exp(), a.sum())), (lambda a, b: (a * b).sin().sum())
    return (
        functional.vjp(pair, (a, b), (x[2], x[3, 0])),
        functional.jvp(pair, (a, b), (x[2], x[3])),
        functional.hvp(scalar, (a, b), (x[2], x[3])),
        functional.vhp(lambda a: model(a).sum(), a, b, create_graph=True),
        functional.jacobian(pair, (a, b), vectorize=True),
        *map(tuple, functional.jacobian(pair, (a, b), vectorize=True, strategy="forward-mode")),
        functional.hessian(scalar, (a, b), vectorize=True),
        lib.autograd.grad(model(a), model[0].weight, x[:, :2], is_grads_batched=True),
    )


PROGRAMS = {
    "row_grads": compute_row_grads,
    "laplacian": differentiate_laplacian,
    "adaptation": differentiate_adaptation,
    "writes": differentiate_writes,
    "vjp": compute_vjp,
    "functional": compute_functional_products,
    "jvp": lambda lib, f, model, x: f.jvp(lambda x: f.vmap(model)(x), (x,), (x.cos(),)),
    "jacrev": lambda lib, f, model, x: f.jacrev(compute_pair, (0, 1), chunk_size=5)(
        x, {"right": x.T}
    ),
    "jacfwd": lambda lib, f, model, x: f.jacfwd(compute_pair, (1, 0))(x, {"right": x.T}),
    "third_order": lambda lib, f, model, x: f.jacfwd(f.jacrev(f.jacfwd(model)))(x[0]),
    "closure": lambda lib, f, model, x: f.grad(lambda a: a * f.grad(lambda b: a * b * b)(a))(
        x[0, 0]
    ),
    "aux": lambda lib, f, model, x: f.grad(lambda a: (a.exp().sum(), [a * 2]), has_aux=True)(x),
    "dims": lambda lib, f, model, x: f.vmap(
        lambda d, k: (d["a"] * d["b"] * k, d["b"]), ({"a": 1, "b": None}, None), (-1, 0)
    )({"a": x, "b": x[:, 0]}, 2),
    "chunks": lambda lib, f, model, x: f.vmap(model, chunk_size=3)(x),
    "promotion": lambda lib, f, model, x: f.vmap(lambda a: a.float().var() + (a > 0) + a.argmax())(
        x
    ),
    "nested": lambda lib, f, model, x: f.vmap(lambda a: f.vmap(lambda b: a @ b.softmax(0))(x))(x),
}
EAGER_PROGRAMS = {"ensemble": differentiate_ensemble, "function": differentiate_custom_function}


def make_rows(lib):
    return lib.tensor(np.random.default_rng(0).normal(size=(4, 3)))


def assert_trees_close(actual, expected):
    actual_leaves, expected_leaves = [], []
    structure = flatten_tree(actual, actual_leaves.append)
    assert structure == flatten_tree(expected, expected_leaves.append)
    for left, right in zip(actual_leaves, expected_leaves):
        arrays = left.detach().numpy(), right.detach().numpy()
        np.testing.assert_allclose(*arrays, rtol=1e-5, atol=1e-7, strict=True)
    return actual_leaves, expected_leaves


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize("name", PROGRAMS | EAGER_PROGRAMS)
def test_matches_pytorch(torch, name):
    program = (PROGRAMS | EAGER_PROGRAMS)[name]
    actual = program(tg, func, make_model(tg), make_rows(tg))
    expected = program(torch, torch.func, make_model(torch), make_rows(torch))
    for left, right in zip(*assert_trees_close(actual, expected)):
        assert left.requires_grad == right.requires_grad


@pytest.mark.filterwarnings("error:This compiled function runs eagerly")
@pytest.mark.parametrize("name", PROGRAMS)
def test_compiled_matches_eager(name):
    model, program = make_model(tg), PROGRAMS[name]

    def run_program(x):
        leaves = []
        flatten_tree(program(tg, func, model, x), leaves.append)
        return [leaf.detach() for leaf in leaves]

    compiled = tg.compile(run_program)
    for scale in (1, -2, 3):
        x = make_rows(tg) * scale
        assert_trees_close(compiled(x), run_program(x))
        model[0].weight.data.mul_(0.9)


def test_plain_loop_with_transforms_matches_pytorch(torch):
    def train(lib, f):
        model, x = make_model(lib), make_rows(lib)
        optimizer = lib.optim.SGD(model.parameters(), 0.01)
        for step in range(120):
            optimizer.zero_grad()
            hidden = model[0](x)  # pending, once the loop is deferred
            loss = model[1:](hidden).square().mean()
            if step > 80 and step % 2:
                slopes = f.vmap(f.grad(lambda row: model[1:](row).sum()))(hidden)
                loss = loss + slopes.square().mean() + f.grad(lambda h: h.sin().sum())(hidden).sum()
            loss.backward()
            optimizer.step()
        return list(model.parameters())

    assert_trees_close(train(tg, func), train(torch, torch.func))


def test_user_op_falls_back_to_a_loop():
    reverse = tg.Op("reverse", lambda x: x[::-1].copy(), lambda grad, out, x: grad.flip(0))
    x = make_rows(tg).requires_grad_()
    out = func.vmap(lambda row: tg.apply(reverse, row))(x)
    assert tg.equal(out, x.flip(1))
    assert tg.equal(tg.autograd.grad(out, x, x.detach())[0], x.flip(1))


def test_randomness_modes():
    def drop(row):
        return tg.stack([tg.nn.functional.dropout(row), tg.randperm(64).float()])

    same, different = (func.vmap(drop, randomness=r)(tg.ones(2, 64)) for r in ("same", "different"))
    assert tg.equal(*same)
    assert (different[0] != different[1]).any(1).all()
    with pytest.raises(RuntimeError, match="randomness='different'"):
        func.vmap(drop)(tg.ones(2, 64))


def test_batch_norm_updates_only_batched_statistics():
    layer, x = tg.nn.BatchNorm1d(3), tg.randn(2, 5, 3)
    _, buffers = func.stack_module_state([layer, layer])
    func.vmap(lambda buffers, rows: func.functional_call(layer, buffers, rows))(buffers, x)
    np.testing.assert_allclose(buffers["running_mean"], 0.1 * x.numpy().mean(1), 1e-5)
    with pytest.raises(RuntimeError, match="BatchNorm"):
        func.vmap(layer)(x)


def test_functional_call_ties_weights_and_restores_them():
    model = tg.nn.Sequential(*(tg.nn.Linear(1, 1, bias=False) for _ in range(2)))
    model[1].weight = original = model[0].weight
    replacements = {"0.weight": tg.tensor([[3.0]])}
    assert func.functional_call(model, replacements, tg.ones(1), strict=True).item() == 9
    with pytest.raises(RuntimeError, match="linear"):
        func.functional_call(model, replacements, tg.ones(2))
    assert model[1].weight is original is next(model.parameters())
    with pytest.raises(RuntimeError, match="typo"):
        func.functional_call(model, replacements | {"typo": original}, tg.ones(1), strict=True)


def differentiate_after_write(x):
    out = func.vmap(tg.exp)(x.requires_grad_())
    out.add_(1).sum().backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (func.vmap(lambda row: row * row.sum().item()), "cannot read"),
        (func.vmap(lambda row: row[row > 0]), "cannot read"),
        (func.vmap(tg.nonzero), "cannot read"),
        (func.vmap(lambda row: tg.zeros(3).add_(row)), "in place"),
        (func.vmap(lambda row: 1.0), "must return tensors"),
        (func.vmap(tg.sin, 2), "dim 2 of a 2-d"),
        (func.vmap(tg.sin, (0, 0)), "structure of in_dims"),
        (func.vmap(tg.sin, out_dims=None), "differs between examples"),
        (func.vmap(lambda row: row.requires_grad_().sum().backward()), "func.grad"),
        (lambda x: func.vmap(tg.add)(x, x.T), "one batch size"),
        (func.grad(tg.sin), "0-d tensor"),
        (func.grad(tg.sum, 1), "argnums"),
        (lambda x: func.grad(tg.sum)(x.long()), "float tensors"),
        (lambda x: func.jvp(tg.sin, (x,), (x[0],)), "shapes"),
        (differentiate_after_write, "inplace"),
    ],
)
def test_invalid_use_is_explained(call, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        call(make_rows(tg))


@pytest.mark.parametrize(
    "scale_grad",
    [lambda grad: 2 * grad.detach(), lambda grad: tg.from_numpy(2 * grad.detach().numpy())],
)
def test_forward_mode_rejects_a_function_with_a_detached_backward(scale_grad):
    class Double(tg.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: scale_grad(grad))

    x = tg.ones(3)
    with pytest.raises(RuntimeError, match=r"Double\.backward.*detached"):
        func.jvp(lambda x: Double.apply(x) + x, (x,), (x,))
    assert func.grad(lambda x: Double.apply(x).sum())(x).tolist() == [2, 2, 2]
