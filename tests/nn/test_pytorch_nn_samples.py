"""PyTorch's own test samples for the modules, functions and optimizers that exist here.

A sample passes, is rejected (raises an exception here) or is wrong. Run with `-s` to see the
counts.
"""

import itertools
from collections import Counter

import pytest

import tinygrad_mlp as tg
from tests.autograd.oracle import values
from tests.ops.test_pytorch_samples import (
    compute_results,
    convert_arguments,
    describe_difference,
    flatten_tree,
)

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _tolerate_usage_errors(monkeypatch):
    pytest.importorskip("expecttest")
    monkeypatch.setattr(tg.errors, "tolerate_usage_errors", True)


def check_samples(torch, samples):
    """Compare both libraries on `samples`, each a `(name, function(lib, arguments), arguments)`."""
    counts, failures = Counter(), Counter()
    for name, run_sample, arguments in samples:
        try:
            expected = flatten_tree(run_sample(torch, convert_arguments(torch, arguments, False)))
        except RuntimeError, ValueError, AssertionError:
            continue  # PyTorch itself rejects it, for example because an option needs a GPU
        try:
            actual = flatten_tree(run_sample(tg, convert_arguments(torch, arguments, True)))
        except Exception as error:
            verdict, reason = "rejected", repr(error)
        else:
            reason = next(filter(None, map(describe_difference, actual, expected, strict=True)), "")
            verdict = "wrong" if reason else "passed"
        counts[verdict] += 1
        failures.update([f"{verdict} {name}: {reason[:120]}"] if reason else [])
    print(
        *failures.items(), {key: counts[key] for key in ("passed", "rejected", "wrong")}, sep="\n"
    )
    assert not counts["wrong"]
    assert counts["passed"] >= max(0.95 * counts.total(), 50)


def test_modules_match_pytorch(torch):
    from torch.testing._internal.common_modules import module_db

    def samples():
        for info, dtype, training in itertools.product(
            module_db, ("float32", "float64"), (True, False)
        ):
            if not hasattr(tg.nn, name := info.module_cls.__name__):
                continue

            def run_sample(lib, arguments, name=name, dtype=dtype, training=training):
                args, kwargs, (first, *others), forward_kwargs = arguments
                lib.manual_seed(0)
                module = (
                    getattr(lib.nn, name)(*args, **kwargs).to(getattr(lib, dtype)).train(training)
                )
                inputs = first, (others, forward_kwargs), {"params": list(module.parameters())}
                outputs = compute_results(
                    lib,
                    lambda x, rest, forward_kwargs, params: module(x, *rest, **forward_kwargs),
                    inputs,
                    False,
                )
                return outputs, module.state_dict(), repr(module)

            torch.manual_seed(0)
            for sample in info.module_inputs_func(
                info,
                device="cpu",
                dtype=getattr(torch, dtype),
                requires_grad=True,
                training=training,
            ):
                constructor_input, forward_input = sample.constructor_input, sample.forward_input
                forward_kwargs = dict(forward_input.kwargs)
                yield (
                    name,
                    run_sample,
                    (
                        constructor_input.args,
                        constructor_input.kwargs,
                        forward_input.args or [forward_kwargs.pop("input")],
                        forward_kwargs,
                    ),
                )

    check_samples(torch, samples())


def test_functions_match_pytorch(torch):
    from torch.testing._internal.common_methods_invocations import op_db

    def samples():
        for info, dtype in itertools.product(op_db, (torch.float32, torch.float64, torch.int64)):
            package, _, name = info.name.rpartition(".")
            is_implemented = package == "nn.functional" and hasattr(tg.nn.functional, name)
            if not is_implemented or dtype not in info.supported_dtypes("cpu"):
                continue

            def run_sample(lib, arguments, name=name):
                first, args, kwargs = arguments
                if name == "embedding":  # PyTorch's samples pass the weight first
                    arguments = args[0], (first,), kwargs
                return compute_results(lib, getattr(lib.nn.functional, name), arguments, False)

            torch.manual_seed(0)
            for sample in info.sample_inputs("cpu", dtype, dtype.is_floating_point):
                if (name, dtype, sample.args[:1]) == ("layer_norm", torch.float32, ((1,),)):
                    continue  # the gradient is exactly 0, and PyTorch's is rounding error
                if (name, dtype) == ("hardsigmoid", torch.float64):
                    continue  # PyTorch's gradient is 1 / 6 rounded to float32
                if (name, dtype) == ("scaled_dot_product_attention", torch.float32):
                    # Scores near 100 magnify rounding errors.
                    sample.input, sample.args = sample.input / 9, [x / 9 for x in sample.args]
                yield name, run_sample, (sample.input, sample.args, sample.kwargs)

    check_samples(torch, samples())


def test_optimizers_match_pytorch(torch):
    from torch.testing._internal.common_optimizers import optim_db

    def samples():
        for info, dtype in itertools.product(optim_db, ("float32", "float64")):
            if not hasattr(tg.optim, info.name):
                continue

            def run_sample(lib, options, name=info.name, dtype=dtype):
                tensor_dtype = getattr(lib, dtype)
                params = [
                    lib.tensor(values(*shape), dtype=tensor_dtype).requires_grad_()
                    for shape in ((2, 3), (3,))
                ]
                optimizer = getattr(lib.optim, name)(params, **options)

                def closure():
                    optimizer.zero_grad()
                    loss = ((params[0] - params[1]) ** 2).mean() + (params[1] ** 2).mean()
                    if name == "LBFGS" and options.get("maximize"):
                        loss = -loss  # with no maximum, rounding errors steer the line search
                    loss.backward()
                    return loss

                return [optimizer.step(closure) for _ in range(6)], params

            for sample in info.optim_inputs_func(device="cpu", dtype=getattr(torch, dtype)):
                yield info.name, run_sample, sample.kwargs

    check_samples(torch, samples())
