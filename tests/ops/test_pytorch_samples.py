"""PyTorch's own sample inputs (`op_db`), run through every name that both libraries have.

Each sample is passed (the same values, dtypes and gradients), rejected (an exception here) or
wrong. Every sample is run; `-s` shows the counts.
"""

import functools
import itertools
import warnings
from collections import Counter

import numpy as np
import pytest

import tinygrad_mlp as tg

DTYPES = ("float32", "float64", "int64", "int32", "uint8", "bool")
UNINITIALIZED = {"empty", "empty_like", "new_empty"}
# The index that these return for equal values is unspecified, so only the values are compared.
UNSPECIFIED_TIE_ORDER = {"topk", "median", "mode", "sort", "argsort"}
# The signs of eigenvectors and singular vectors are unspecified, so magnitudes are compared.
UNSPECIFIED_SIGNS = {"linalg.eigh", "linalg.svd"}
# Their gradients magnify rounding errors, which in float32 exceed the usual tolerance.
ILL_CONDITIONED = {"linalg.lstsq", "linalg.pinv", "linalg.svd", "logcumsumexp"}


def find_implementation(info, in_place=False):
    if in_place:
        return getattr(tg.Tensor, info.name + "_", None) if info.inplace_variant else None
    if info.full_name in ("uniform", "exponential", "normal.in_place"):
        return getattr(tg.Tensor, info.name + "_")
    if info.name == "einsum":
        return lambda tensors, equation: tg.einsum(equation, tensors)
    if info.full_name == "linalg.lstsq.grad_oriented":
        return lambda *args, **kwargs: tg.linalg.lstsq(*args, **kwargs)[:2]
    if info.full_name == "linalg.pinv.singular":
        return lambda a, b: tg.linalg.pinv(a @ b.mT)
    if info.name.startswith("nn."):
        return None  # the layers have tests of their own
    try:
        found = functools.reduce(getattr, info.name.split("."), tg)
    except AttributeError:
        found = None
    if info.name == "where":
        return tg.Tensor.where  # the samples are in the method's order
    found = found if callable(found) else getattr(tg.Tensor, info.name, None)
    return found.fget if isinstance(found, property) else found


def convert_arguments(torch, value, to_tinygrad):
    """A copy of a sample's arguments, for one library or the other."""
    if isinstance(value, torch.Tensor):
        tracked = value.requires_grad
        if to_tinygrad:
            return tg.tensor(value.detach().numpy(), requires_grad=tracked)
        return value.detach().clone().requires_grad_(tracked)
    if isinstance(value, dict):
        return {name: convert_arguments(torch, item, to_tinygrad) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(convert_arguments(torch, item, to_tinygrad) for item in value)
    if to_tinygrad and isinstance(value, torch.dtype):
        return getattr(tg, str(value).removeprefix("torch."))
    return value


def flatten_tree(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in flatten_tree(item)]
    return [value]


def compute_results(lib, function, arguments, in_place):
    """The outputs, and then the gradient of their weighted sum for each tracked input."""
    first, args, kwargs = arguments
    variables = [item for item in flatten_tree(arguments) if getattr(item, "requires_grad", False)]
    lib.default_generator.manual_seed(42)
    outputs = flatten_tree(function(first.clone() if in_place else first, *args, **kwargs))
    tracked = [item for item in outputs if getattr(item, "requires_grad", False)]
    if not (tracked and variables):
        return outputs, []
    weights = [
        lib.tensor(np.random.default_rng(0).uniform(1, 2, tuple(item.shape)), dtype=item.dtype)
        for item in tracked
    ]
    grads = lib.autograd.grad(tracked, variables, weights, allow_unused=True)
    return outputs, [lib.zeros_like(v) if g is None else g for v, g in zip(variables, grads)]


def describe_difference(actual, reference_value, values=True, float32_tolerance=2e-5):
    if not hasattr(reference_value, "dtype"):
        return None if actual == reference_value else f"{actual} for {reference_value}"
    layouts = [(str(item.dtype), tuple(item.shape)) for item in (actual, reference_value)]
    if layouts[0] != layouts[1]:
        return f"{layouts[0]} for {layouts[1]}"
    actual, reference_value = actual.detach().numpy(), reference_value.detach().numpy()
    tolerance = {"float32": float32_tolerance, "float64": 1e-9}.get(reference_value.dtype.name, 0)
    if values and not np.allclose(actual, reference_value, tolerance, tolerance, equal_nan=True):
        is_mismatch = ~np.isclose(actual, reference_value, tolerance, tolerance, equal_nan=True)
        return f"{actual[is_mismatch][:3]} for {reference_value[is_mismatch][:3]}"
    return None


def has_ties(tensor):
    return tensor.unique().numel() < tensor.numel()


def check_sample(torch, info, sample, in_place):
    """The verdict and the reason for it. None if the sample does not apply."""
    arguments = sample.input, sample.args, sample.kwargs
    kinds = [getattr(item, "dtype", item) for item in flatten_tree(arguments)]
    if any(isinstance(item, complex) for item in kinds) or any(
        isinstance(item, torch.dtype) and str(item)[6:] not in DTYPES for item in kinds
    ):
        return None
    writes = in_place or info.name == "zero_"

    def normalize(function):
        if info.name not in UNSPECIFIED_SIGNS:
            return function
        size = min(sample.input.shape[-2:])  # any further vectors are an arbitrary basis
        return lambda *args, **kwargs: [
            (out.mT if index == 2 else out)[..., :size].abs()
            for index, out in enumerate(function(*args, **kwargs))
        ]

    try:
        reference_value = info.inplace_variant if in_place else info.op
        if info.full_name in ("rand_like", "normal.number_mean"):
            reference_value = getattr(
                torch, info.name
            )  # the table calls randn_like, and swaps arguments
        expected = compute_results(
            torch, normalize(reference_value), convert_arguments(torch, arguments, False), writes
        )
    except RuntimeError, TypeError:
        return None  # PyTorch raises too: a result that does not fit in place, for instance
    try:
        actual = compute_results(
            tg,
            normalize(find_implementation(info, in_place)),
            convert_arguments(torch, arguments, True),
            writes,
        )
    except Exception as error:
        return "rejected", f"{type(error).__name__}: {error}"
    if (
        info.name in UNSPECIFIED_TIE_ORDER
        and not sample.kwargs.get("stable")
        and has_ties(sample.input)
    ):
        count = info.name != "argsort"
        actual, expected = (actual[0][:count], []), (expected[0][:count], [])
    for part, actual_part, expected_part in zip(("output", "gradient"), actual, expected):
        if len(actual_part) != len(expected_part):
            return "wrong", f"{len(actual_part)} {part}s for {len(expected_part)}"
        for pair in zip(actual_part, expected_part):
            tolerance = 1e-3 if part == "gradient" and info.name in ILL_CONDITIONED else 2e-5
            if reason := describe_difference(*pair, info.name not in UNINITIALIZED, tolerance):
                return "wrong", f"{part}: {reason}"
    return "passed", ""


def check_all_samples(torch, op_db):
    for info, name, in_place in itertools.product(op_db, DTYPES, (False, True)):
        dtype = getattr(torch, name)
        if not callable(find_implementation(info, in_place)) or dtype not in info.supported_dtypes(
            "cpu"
        ):
            continue
        tracked = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
        torch.default_generator.manual_seed(0)
        # The table's own `sample_inputs` walks the stack, and reseeds every back end, each sample.
        samples = info.sample_inputs_func(info, "cpu", dtype, tracked and dtype.is_floating_point)
        for sample in samples:
            if found := check_sample(torch, info, sample, in_place):
                yield info.full_name + "_" * in_place, name, sample, *found


def test_no_sample_is_wrong_and_few_are_rejected(torch):
    pytest.importorskip("expecttest")
    counts, passing, examples = Counter(), set(), {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db

        for name, dtype, sample, verdict, reason in check_all_samples(torch, op_db):
            counts[verdict] += 1
            counts[verdict, name] += 1
            if not reason:
                passing.add(name)
            elif (verdict, name) not in examples:
                examples[verdict, name] = f"{dtype}: {reason[:110]} | {sample.summary()[12:190]}"
    lines = [f"{key} x{counts[key]} {example}" for key, example in sorted(examples.items())]
    print(*lines, sep="\n")
    print(len(passing), "ops:", {key: counts[key] for key in ("passed", "rejected", "wrong")})
    assert not counts["wrong"]
    assert counts["passed"] >= 0.95 * (counts["passed"] + counts["rejected"])
    assert {info.full_name for info in op_db if callable(find_implementation(info))} - passing == {
        "norm.nuc"
    }
