"""Fusion of neighbouring operations into DOT and SUM values."""

from ... import ops
from ..ir import SQUARE, Graph, Opcode, View


def fuse_into_matmul(graph: Graph) -> None:
    """Rewrite `dot(a, b) + c` as `dot(a, b, c)`, and a scalar `sum(a * b)` as `dot(a, b)`."""
    users = graph.get_users()

    def is_only_use(view: View) -> bool:
        return len(users[view.value]) == 1 and view == view.value.full_view

    for value in graph.values:
        if value.function is ops.add:
            for view, addend in (value.inputs, value.inputs[::-1]):
                dot = view.value
                if dot.opcode is Opcode.DOT and len(dot.inputs) == 2 and is_only_use(view):
                    addend = addend._replace(
                        shape=dot.iteration_shape, strides=(*addend.strides, 0)
                    )
                    value.opcode, value.function = Opcode.DOT, None
                    value.inputs = [*dot.inputs, addend]
                    break
        elif value.opcode is Opcode.SUM and not value.shape and is_only_use(value.inputs[0]):
            terms = value.inputs[0].value
            if terms.function in (ops.mul, SQUARE):
                value.opcode, value.inputs = Opcode.DOT, [terms.inputs[0], terms.inputs[-1]]
    graph.eliminate_dead_code()


def fuse_into_sums(graph: Graph) -> None:
    """Make the SUM of a product, such as a variance, multiply its two factors as it loads them."""
    users = graph.get_users()
    for value in graph.values:
        if value.opcode is not Opcode.SUM:
            continue
        (view,) = value.inputs
        terms = view.value
        if terms.function in (ops.mul, SQUARE) and len(users[terms]) == 1:
            dims = [d for d in map(view.get_source_dim, range(len(view.shape))) if d is not None]
            is_permutation = len(set(dims)) == len(view.shape) == len(terms.shape)
            if is_permutation and all(x.strides[terms.contiguous_dim] for x in terms.inputs):
                value.inputs = [terms.inputs[index].select_dims(dims) for index in (0, -1)]
                value.kernel = value.kernel[0], "dot"
    graph.eliminate_dead_code()
