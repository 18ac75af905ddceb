"""Names for the nodes, leaves and layers of a graph. The user's own names take precedence."""

import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..autograd import Tensor
from ..core import Edge, Node, Scope
from ..errors import PACKAGE_DIRECTORY
from ..nn import Module

type ModulePaths = Mapping[int, str]  # by the id of a module

LOSS_SCOPE_NAME = "the loss"  # the scope of a `loss_fn` that is not a module


def list_scopes(scope: Scope) -> list[Any]:
    """Return `scope` and those that enclose it, outermost first. Each is `(owner, parent)`."""
    scopes = []
    while scope is not None:
        scopes.append(scope)
        scope = scope[1]
    return scopes[::-1]


def has_submodules(owner: Any) -> bool:
    return isinstance(owner, Module) and next(owner.named_children(), None) is not None


def find_layer_scope(scope: Scope) -> Any:
    """Return the outermost enclosing scope whose owner has no submodules, or None."""
    layer = None
    while scope is not None:
        layer, scope = (layer if has_submodules(scope[0]) else scope), scope[1]
    return layer


def get_module_paths(models: Iterable[Module]) -> dict[int, str]:
    return {id(module): path for model in models for path, module in model.named_modules()}


def format_owner(owner: Any, module_paths: ModulePaths) -> str:
    """Format a module as `Linear '0'`, and a composite function as its name."""
    if isinstance(owner, str):
        return owner
    path = module_paths.get(id(owner))
    return type(owner).__name__ + (f" {path!r}" if path else "")


def _get_caller_variables() -> dict[str, Any]:
    """Return the public variables of the first frame outside this library, locals first."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE_DIRECTORY):
        frame = frame.f_back
    variables = dict(frame.f_locals)
    variables |= {name: value for name, value in frame.f_globals.items() if name not in variables}
    return {name: v for name, v in variables.items() if name.isidentifier() and name[0] != "_"}


class NameTable:
    """A unique name for each node, leaf and constant of one graph."""

    def __init__(self, root: Edge, nodes: list[Node], names: Mapping[str, Any] | None) -> None:
        variables = {**(names or {})}
        variables |= {k: v for k, v in _get_caller_variables().items() if k not in variables}
        self._names: dict[Any, str] = {}  # by node, or by the id of an array
        self._used_names: set[str] = set()
        self._suffix_counts: Counter[str] = Counter()
        self._producers = {id(node.values[0]): node for node in nodes}
        self._originals: list[tuple[str, np.ndarray]] = []  # data that a layer may have copied
        leaf_ids = {id(p.array) for node in nodes for p in node.parents if isinstance(p, Tensor)}
        graph_keys = leaf_ids | {id(value) for node in nodes for value in node.values} | set(nodes)

        def name_tensor(name: str, tensor: Any) -> None:
            if isinstance(tensor, Tensor):
                key = tensor.grad_fn or id(tensor.array)
                if (key in graph_keys or tensor is root) and key not in self._names:
                    self._assign_name(key, name)
                if not tensor.requires_grad and tensor.numel() > 1:
                    self._originals.append((name, tensor.array))

        for name, tensor in (names or {}).items():
            name_tensor(str(name), tensor)
        owners = [scope[0] for node in nodes for scope in list_scopes(node.scope)[:1]]
        modules = {id(m): m for m in (*owners, *variables.values()) if isinstance(m, Module)}
        models, paths = [], {key: get_module_paths([m]) for key, m in modules.items()}
        # The largest model comes first, so that a layer is named by its path in that model.
        for model in sorted(modules.values(), key=lambda module: -len(paths[id(module)])):
            if parameter_ids := {id(p.array) for p in model.parameters()} & leaf_ids:
                leaf_ids -= parameter_ids
                models.append(model)
        variable_names = {id(value): name for name, value in reversed(variables.items())}
        for model in models:
            model_name = variable_names.get(id(model), type(model).__name__)
            for name, tensor in (*model.named_parameters(), *model.named_buffers()):
                name_tensor(f"{model_name}.{name}" if len(models) > 1 else name, tensor)
        self.module_paths = {k: v for m in reversed(models) for k, v in paths[id(m)].items()}
        for name, tensor in variables.items():
            name_tensor(name, tensor)
        self._user_named_keys = set(self._names)
        self._masks = {id(n.values[-1]) for n in nodes if n.scope and n.scope[0] == "dropout"}
        if isinstance(root, Node) and root not in self._names:
            self._assign_name(root, "loss")
        self._stems = self._find_layer_outputs(nodes)
        self._stem_counts = Counter(self._stems.values())

    def _find_layer_outputs(self, nodes: list[Node]) -> dict[Node, tuple[str, bool]]:
        """Map the last node of each layer's call to a stem, and to whether that needs a number."""
        last_nodes = {id(scope): node for node in nodes for scope in list_scopes(node.scope)}
        stems = {}
        for node in dict.fromkeys(last_nodes.values()):
            scope = find_layer_scope(node.scope) or node.scope
            if scope and last_nodes[id(scope)] is node:
                attribute = self.module_paths.get(id(scope[0]), "").rpartition(".")[2]
                kind = format_owner(scope[0], {}).lower()
                # An attribute such as `tanh` would read as the function, so it gets a number.
                is_named = attribute not in ("", kind) and not attribute.isdigit()
                stems[node] = (attribute, False) if is_named else (kind, True)
        return stems

    def _assign_name(self, key: Any, stem: str, is_numbered: bool = False) -> str:
        name = stem
        while is_numbered or name in self._used_names:
            self._suffix_counts[stem] += 1
            separator = "_" * stem[-1:].isdigit()
            name, is_numbered = f"{stem}{separator}{self._suffix_counts[stem]}", False
        self._used_names.add(name)
        self._names[key] = name
        return name

    def find_original(self, array: np.ndarray) -> np.ndarray:
        """Return the user's data that has the elements of `array`, or else `array`.

        Layers check and reshape their indices outside the graph, so only the values identify them.
        """
        kind = array.dtype.kind
        if id(array) in self._names:
            return array
        for name, original in [*self._originals, *[("indices", array)] * (kind == "i")]:
            is_alike = original.size == array.size if kind == "i" else original.shape == array.shape
            if is_alike and original.dtype.kind == kind and np.all(original.flat == array.flat):
                if id(original) not in self._names:
                    self._assign_name(id(original), name)
                    self._originals.append((name, original))  # which also keeps its id in use
                    self._user_named_keys.add(id(original))
                return original
        return array

    def get_name(self, value: Edge | np.ndarray) -> str:
        """Return the name of a node, a leaf or a saved array, and generate one if it has none."""
        key: Any
        is_numbered = True
        if isinstance(value, Node):
            key, (stem, is_numbered) = value, self._stems.get(value, (value.op.name, True))
            is_numbered = is_numbered or self._stem_counts[stem, False] > 1
        elif isinstance(value, Tensor):
            key, stem = id(value.array), "leaf"
        elif id(value) in self._producers:
            return self.get_name(self._producers[id(value)])
        else:
            is_mask = value.dtype.kind == "b" or id(value) in self._masks
            key, stem = id(self.find_original(value)), "mask" if is_mask else "data"
        return self._names.get(key) or self._assign_name(key, stem, is_numbered)

    def has_user_name(self, array: np.ndarray) -> bool:
        return id(array) in self._user_named_keys
