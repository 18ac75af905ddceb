import numpy as np
import pytest

import tinygrad_mlp as tg
from tests.autograd.oracle import assert_matches_pytorch, values
from tests.compiler.differential import assert_engine_agrees

DISTRIBUTIONS = [
    "Normal(x, x.exp())", "Normal(0.5, x[0].exp())", "Uniform(x, x + 2)",
    "Independent(Normal(x, 2), 1)", "Categorical(x.exp())", "Categorical(logits=x)",
    "Bernoulli(x.sigmoid())", "Bernoulli(logits=x)",
]  # fmt: skip
MORE_DISTRIBUTIONS = [
    "Exponential(x.exp())", "Laplace(x, x.exp())", "LogNormal(x, x.sigmoid())",
    "Poisson(x.exp() * 8)", "Gamma(x.exp(), x.cos() + 2)", "Beta(x.exp(), 2.5)",
    "Dirichlet(x.exp())", "StudentT(x.exp() + 2, x, x.sigmoid())", "OneHotCategorical(logits=x)",
    "MultivariateNormal(x, x.T @ x)", "MultivariateNormal(x[0], None, x.T @ x)",
    "MultivariateNormal(x[0], scale_tril=x.exp().diag_embed() + x[:3].tril(-1))",
    "MixtureSameFamily(Categorical(logits=x), Normal(x, x.exp()))",
    "MixtureSameFamily(Categorical(x[:, 0].exp()), Independent(Normal(x, 2), 1))",
    "TransformedDistribution(Normal(x, 1), [TanhTransform(1), AffineTransform(1, 2, 0, 1)])",
    "TransformedDistribution(Normal(x[0], 1), [AffineTransform(x, x / 2, 1), SigmoidTransform()])",
    "TransformedDistribution(LogNormal(x, 1), [ExpTransform().inv, AffineTransform(x, 3).inv])",
    "TransformedDistribution(MultivariateNormal(x[0], x.T @ x), AffineTransform(x, -3))",
]  # fmt: skip
GAMMA_BASED = ("Gamma", "Beta", "Dirichlet", "StudentT")


def evaluate_source(lib, source, x):
    return eval(source, {**vars(lib.distributions), "x": x})


@pytest.mark.parametrize("shape", [(3,), (5, 4)])
@pytest.mark.parametrize("source", DISTRIBUTIONS)
def test_samples_values_and_gradients_match_pytorch(torch, source, shape):
    def compute_outputs(lib, x):
        p = evaluate_source(lib, source, x)
        samples = [p.sample(), p.sample((6, 2)), *([p.rsample((2,))] if p.has_rsample else [])]
        results = [*(sample.double() for sample in samples), *map(p.log_prob, samples), p.entropy()]
        if "Uniform" not in source:
            results.append(lib.distributions.kl_divergence(p, evaluate_source(lib, source, x * x)))
        return *results, lib.rand(1).double()

    assert_matches_pytorch(torch, compute_outputs, values(*shape), order=2)


@pytest.mark.parametrize("source", DISTRIBUTIONS)
def test_float32_samples_and_repr_match_pytorch(torch, source):
    def compute_outputs(lib):
        p = evaluate_source(lib, source, lib.linspace(0, 1, 20))
        printed.append(repr((p, p.batch_shape, p.event_shape)))
        return p.sample(), p.sample((3,))

    printed = []
    assert_matches_pytorch(torch, compute_outputs, order=0)
    assert printed[0] == printed[1]


def test_masked_category_entropy_and_gradient_match_pytorch(torch):
    def compute_outputs(lib, x):
        p = lib.distributions.Categorical(logits=x.masked_fill(x < 0, -lib.inf))
        return p.entropy(), p.log_prob(p.sample()), p.probs

    assert_matches_pytorch(torch, compute_outputs, values(9))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("Normal(0, -1)", "scale must be above 0"),
        ("Normal(x / 0 * 0, 1)", "NaN"),
        ("Uniform(2, 1)", "below high"),
        ("Categorical(x - 2)", "0 or more"),
        ("Categorical(x, x)", "not both"),
        ("Categorical(x).log_prob(x[2])", "out of range"),
        ("Categorical(x).rsample()", "no rsample"),
        ("Bernoulli(x)", "between 0 and 1"),
        ("Bernoulli(0.5).log_prob(x)", "0 or 1"),
        ("Gamma(x - 2, 1)", "above 0"),
        ("Beta(1, 2).log_prob(x)", "between 0 and 1"),
        ("Poisson(x).log_prob(x / 2)", "integer"),
        ("LogNormal(0, 1).log_prob(-x)", "range of the transforms"),
        ("MultivariateNormal(x, -x.diag())", "positive definite"),
        ("MultivariateNormal(x, scale_tril=x.outer(x))", "lower triangular"),
        ("MixtureSameFamily(Categorical(x), Normal(x[1:], 1))", "a category for each"),
        ("kl_divergence(Normal(0, 1), Uniform(0, 1))", "same type"),
    ],
)
def test_invalid_usage_is_reported(call, message):
    with pytest.raises((ValueError, RuntimeError, IndexError), match=message):
        evaluate_source(tg, call, tg.tensor([1.0, 2.0, 3.0]))


@pytest.mark.parametrize("source", MORE_DISTRIBUTIONS)
def test_densities_moments_and_gradients_match_pytorch(torch, source):
    def compute_outputs(lib, x):
        p, q = evaluate_source(lib, source, x), evaluate_source(lib, source, x.sin())
        samples = [p.sample(), p.sample((6, 2))]
        if p.has_rsample and not source.startswith(GAMMA_BASED):
            samples.append(p.rsample((2,)))
        results = [*samples, *map(p.log_prob, samples), p.expand((2, *p.batch_shape)).sample()]
        if not source.startswith("Transformed"):
            results += [p.mean, p.variance, p.stddev]
        if not source.startswith(("Transformed", "Mixture", "Poisson")):
            results.append(p.entropy())
        if not source.startswith(("Transformed", "Mixture", "StudentT")):
            results.append(lib.distributions.kl_divergence(p, q))
        return *results, lib.rand(1).double()

    # PyTorch's trigamma function is accurate only to about 1e-9.
    assert_matches_pytorch(torch, compute_outputs, values(5, 3), tolerance=1e-7)


@pytest.mark.parametrize("source", MORE_DISTRIBUTIONS)
def test_float32_stream_matches_pytorch(torch, source):
    def draw_samples(lib, x):
        return evaluate_source(lib, source, x).sample((40,)), lib.randn(3)

    x = values(5, 3).astype("float32")
    assert_matches_pytorch(torch, draw_samples, x, order=0, tolerance=2e-5)


@pytest.mark.parametrize("source", MORE_DISTRIBUTIONS)
def test_compiled_samples_and_gradients_agree_with_eager(source):
    x = tg.tensor(values(5, 3), requires_grad=True)
    build = eval(f"lambda x: {source}", {**vars(tg.distributions)})

    def run_forward_and_backward():
        p = build(x)
        samples = [p.rsample() if p.has_rsample else p.sample() for _ in range(2)]
        return [*samples, *tg.autograd.grad(p.log_prob(samples[0]).sum(), x)]

    assert_engine_agrees(run_forward_and_backward)


@pytest.mark.parametrize("concentration", [0.05, 1, 7.5, 900, 1e6])
def test_gamma_gradient_is_that_of_the_quantile_function(concentration):
    special = pytest.importorskip("scipy.special")
    tg.manual_seed(0)
    alpha = tg.full((200,), concentration, dtype=tg.float64, requires_grad=True)
    samples = tg.distributions.Gamma(alpha, 1).rsample()
    quantiles, step = (
        special.gammainc(concentration, samples.detach().numpy()),
        1e-5 * concentration,
    )
    high, low = (special.gammaincinv(concentration + d, quantiles) for d in (step, -step))
    np.testing.assert_allclose(
        tg.autograd.grad(samples.sum(), alpha)[0], (high - low) / (2 * step), 1e-5
    )


def test_beta_gradient_is_unbiased():
    tg.manual_seed(0)
    a = tg.tensor(2.0, requires_grad=True)
    (grad,) = tg.autograd.grad(tg.distributions.Beta(a, 3).rsample((5000,)).mean(), a)
    assert grad.item() == pytest.approx(3 / 25, rel=0.03)  # the derivative of a / (a + 3)


def test_tiny_concentrations_give_finite_densities():
    tg.manual_seed(0)
    p = tg.distributions.Beta(tg.full((500,), 1e-3), 1e-3)
    assert p.log_prob(p.sample()).isfinite().all()
