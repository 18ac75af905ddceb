"""Time the public API in eager mode against PyTorch, sorted by descending time ratio.

    python -m bench.microbenchmarks [NAME ...]

NAME is a case or a group of cases. Each case runs on one thread, on square matrices of size 16,
100, 316 and 1000; the last two each have ten times the elements of the previous one. The ratio is
tinygrad_mlp's time divided by PyTorch's. The "scaling" group has no PyTorch equivalent: its ratio
is time(10 * size) / (10 * time(size)).
"""

import argparse
import math
import time
from collections.abc import Callable
from typing import Any

lazy import torch
lazy from threadpoolctl import threadpool_limits

import tinygrad_mlp as tg

from . import programs, scaling, tensors

MATRIX_SIZES = (16, 100, 316, 1000)
GROUPS: dict[str, dict[str, Any]] = {**tensors.GROUPS, **programs.GROUPS, "scaling": scaling.CASES}


def measure_seconds(*runs: Callable[[], Any]) -> list[float]:
    """Return the minimum time of each of `runs`, over three interleaved rounds of 10 ms."""
    min_seconds = [math.inf] * len(runs)
    for _ in range(3):
        for index, run in enumerate(runs):
            end = (now := time.perf_counter()) + 0.01
            while (start := now) < end:
                run()
                now = time.perf_counter()
                min_seconds[index] = min(min_seconds[index], now - start)
    return min_seconds


def compare_with_peer(peer: Any, case: Any) -> list[tuple[float, float]]:
    """Return (seconds, ratio to the seconds of `peer`) for `case` at each matrix size."""
    pairs = [measure_seconds(case(tg, size), case(peer, size)) for size in MATRIX_SIZES]
    return [(seconds, seconds / peer_seconds) for seconds, peer_seconds in pairs]


def measure_scaling(case: Any) -> list[tuple[float, float]]:
    """Return (seconds, ratio to linear scaling) for `case` at the base size and ten times that."""
    base_seconds, scaled_seconds = measure_seconds(
        case(scaling.BASE_SIZE), case(10 * scaling.BASE_SIZE)
    )
    return [(base_seconds, 1), (scaled_seconds, scaled_seconds / base_seconds / 10)]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.microbenchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"a case, or {', '.join(GROUPS)}")
    names = set(parser.parse_args(arguments).names)
    if unknown := names.difference(GROUPS, *GROUPS.values()):
        parser.error(f"there is no case or group named {min(unknown)}")
    torch.set_num_threads(1)
    tg.set_num_threads(1)
    tg.ones(1000, 1000).relu()  # preloads the kernels, so timings do not depend on case order
    with threadpool_limits(1):  # NumPy's BLAS
        results = {
            name: measure_scaling(case) if group == "scaling" else compare_with_peer(torch, case)
            for group, cases in GROUPS.items()
            for name, case in cases.items()
            if not names or names & {group, name}
        }
    max_ratios = {name: max(ratio for _, ratio in cells) for name, cells in results.items()}
    print(f"{'microseconds, ratio':24}", *(f"{f'size {size}':>15}" for size in MATRIX_SIZES))
    for name in sorted(results, key=lambda name: -max_ratios[name]):
        print(
            f"{name:24}", *(f"{seconds * 1e6:9.0f}{ratio:6.1f}" for seconds, ratio in results[name])
        )
    slow_count = sum(ratio > 2 for ratio in max_ratios.values())
    print(f"{slow_count} of {len(results)} cases have a ratio above 2.")
