"""A process's first use of a kernel may happen inside a trace."""

import subprocess
import sys


def test_loading_a_kernel_during_a_trace_is_not_user_code():
    source = """
import tinygrad_mlp as tg
layer, x = tg.nn.GELU(), tg.ones(600)
print(round(tg.compile(lambda x: layer(x).mean())(x).item(), 4))
"""
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "0.8413\n"
