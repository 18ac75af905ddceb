"""Reverse-mode autograd. Read `op`, `tensor_base`, `dispatch`, `node` and `engine`, in order."""

# ruff: noqa: F401
from . import mutation_counter
from .dispatch import Interpreter, apply, copy_ignore_fp_context, run_forward
from .engine import Edge, run_backward, sort_topologically
from .mutation_counter import increment_version
from .node import Node, rebase_view, refresh_view
from .op import Op, OpKind
from .state import Scope, thread_state
from .storage import Storage, next_sequence_number
from .tensor_base import TensorBase, wrap_array
