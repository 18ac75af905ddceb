"""Run the program `sys.argv[1]`, and print the seconds that it took after `import torch`."""

import runpy
import sys
import time

import torch  # noqa: F401

if __name__ == "__main__":
    start = time.perf_counter()
    runpy.run_path(sys.argv[1], run_name="__main__")
    print(time.perf_counter() - start)
