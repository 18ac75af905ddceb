"""Linear algebra and statistics, beyond what PyTorch's sample tables cover."""

import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.autograd.oracle import assert_matches_pytorch, values
from tests.compiler.differential import assert_engine_agrees

SQUARE_CALLS = [
    "linalg.solve(a, a.mT.exp())", "linalg.solve_triangular(a, a.exp(), upper=False)",
    "linalg.inv(a)", "linalg.det(a)", "linalg.slogdet(a)[1]", "linalg.cholesky(a @ a.mT)",
    "linalg.eigh(a + a.mT)[1] ** 2", "linalg.eigvalsh(a + a.mT)", "linalg.matrix_exp(a)",
    "linalg.cholesky_solve(a.exp(), a)",
]  # fmt: skip
CALLS = [
    "linalg.pinv(a)", "linalg.lstsq(a, a.exp())[0]", "linalg.matrix_norm(a, 'nuc')",
    "linalg.svd(a, False)[0] ** 2", "linalg.svd(a, False)[2] ** 2", "linalg.qr(a)[0]",
    "linalg.qr(a)[1]", "a.cummax(1)[0]", "a.logcumsumexp(2)", "a.quantile(0.3, 1)", "a.lgamma()",
    "a.scatter_reduce(1, (a > 0).long(), a.exp(), 'prod')",
    "a.scatter_reduce(1, (a > 0).long(), a.exp(), 'amin', include_self=False)",
]  # fmt: skip
parametrize_calls = pytest.mark.parametrize(
    ("call", "shape"),
    [(call, (2, 3, 3)) for call in SQUARE_CALLS]
    + [(call, shape) for call in CALLS for shape in ((2, 4, 2), (2, 2, 4))],
)


def make_function(call):
    return eval(f"lambda a: {call}", {"linalg": tg.linalg})


@parametrize_calls
def test_derivatives_match_finite_differences(call, shape):
    run = make_function(call)
    a = tg.tensor(values(*shape), requires_grad=True)
    assert tg.autograd.gradcheck(run, a) and tg.autograd.gradgradcheck(run, a)


@parametrize_calls
def test_compiled_result_and_gradient_agree_with_eager(call, shape):
    run, a = make_function(call), tg.tensor(values(*shape), requires_grad=True)

    def run_forward_and_backward():
        out = run(a)
        return [out, *tg.autograd.grad((out * out.detach().cos()).sum(), a)]

    assert_engine_agrees(run_forward_and_backward)


@parametrize_calls
def test_vmap_of_gradient_matches_loop(call, shape):
    run, batch = make_function(call), tg.tensor(values(2, *shape))
    compute_grad = tg.func.grad(lambda a: run(a).sin().sum())
    assert tg.vmap(compute_grad)(batch).allclose(tg.stack([compute_grad(a) for a in batch]))


def test_det_of_singular_matrix_has_cofactor_gradient():
    a = tg.tensor([[1.0, 2.0], [2.0, 4.0]], requires_grad=True)
    np.testing.assert_allclose(tg.autograd.grad(a.det(), a)[0], [[4, -2], [-2, 1]], 1e-6)


def test_full_factors_are_orthogonal():
    a = tg.tensor(values(5, 2))
    for q in (tg.linalg.svd(a).U, tg.linalg.svd(a.T).Vh, tg.linalg.qr(a, "complete").Q):
        np.testing.assert_allclose(q @ q.T, np.eye(5), atol=1e-14)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("inv(ones(2, 2))", "Singular"),
        ("cholesky(-ones(2, 2))", "positive definite"),
        ("solve(ones(2, 3), ones(2))", "square float matrices"),
        ("solve(ones(1, 1), ones(1).double())", "Convert one"),
        ("matrix_norm(ones(2, 2), 3)", "ord=3"),
    ],
)
def test_invalid_matrix_is_reported(call, message):
    with pytest.raises(RuntimeError, match=message):
        eval(call, {**vars(tg.linalg), "ones": tg.ones})


def test_gamma_functions_match_pytorch_at_poles(torch):
    x = np.array([0.0, -0.0, -1, -2, 1, 2, 1e-8, 1e8, 1e306, -7.5, np.inf, np.nan])
    assert_matches_pytorch(torch, lambda lib, x: (x.lgamma(), x.digamma()), x, order=0)


@pytest.mark.parametrize(
    "call",
    ["matrix_exp(a * 20)", "slogdet(a)[1]", "special.entr(a.abs())", "trapezoid(a, a[0, 0], dim=1)",
     "cov(a[0])", "corrcoef(a[0])", "mode(a.round(), 1)[0]"],
)  # fmt: skip
def test_value_and_gradient_match_pytorch(torch, call):
    assert_matches_pytorch(torch, lambda lib, a: eval(f"lib.{call}"), values(2, 3, 3), order=1)


def test_meta_module_is_a_template_for_functional_call():
    template = tg.nn.Linear(2, 1, bias=False).to("meta").to(device=tg.device("meta"))
    assert tg.func.functional_call(template, {"weight": tg.ones(1, 2)}, tg.ones(2)).item() == 2


def test_type_promotion_matches_pytorch(torch):
    def describe(lib):
        types = [getattr(lib, dtype.name) for dtype in tg.dtypes.ALL_DTYPES]
        operands = [True, 1, 1.0, *(lib.ones(s, dtype=t) for t in types for s in ((), (2,)))]
        promoted = [lib.promote_types(a, b) for a in types for b in types]
        return str(promoted + [lib.result_type(a, b) for a in operands for b in operands])

    assert describe(tg) == describe(torch)


def test_dlpack_shares_memory_with_pytorch(torch):
    x = tg.zeros(2, 3)
    tg.from_dlpack(torch.from_dlpack(x.T))[2, 0] = 5
    assert x[0, 2] == 5
    with pytest.raises(BufferError, match="detach"):
        np.from_dlpack(x.requires_grad_())


def test_view_shares_its_storage():
    x = tg.arange(6.0)
    view = x.reshape(2, 3)[1:, 1:]
    view.storage()[0] = 9
    assert view.storage().tolist() == [9, 1, 2, 3, 4, 5] == x.tolist()
    assert (view.storage_offset(), view.storage().data_ptr()) == (4, x.data_ptr())


def test_only_the_cpu_is_a_device_context():
    with tg.device("cpu"):
        assert tg.ones(1).device.type == "cpu"
    with pytest.raises(RuntimeError, match="GPUs are not supported"), tg.device("cuda"):
        pass
