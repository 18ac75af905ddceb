"""Folding a large graph: the nodes that one call of a module created become one group."""

import itertools
from typing import Any, NamedTuple

from ..core import Node
from .names import (
    LOSS_SCOPE_NAME,
    ModulePaths,
    find_layer_scope,
    format_owner,
    has_submodules,
    list_scopes,
)

MAX_UNFOLDED_NODE_COUNT = 6
MAX_GROUP_COUNT = 24


class NodeGroup(NamedTuple):
    label: str  # empty for a single node
    nodes: list[Node]
    scope: Any = None  # of the call that created the nodes

    @property
    def function_name(self) -> str:
        """The composite function that computes its result, or else the op."""
        scopes = list_scopes(self.nodes[-1].scope)[max(len(list_scopes(self.scope)) - 1, 0) :]
        return next((s[0] for s in scopes if isinstance(s[0], str)), self.nodes[-1].op.name)

    @property
    def is_container(self) -> bool:
        """Whether it spans several layers."""
        return bool(self.label) and (self.scope is None or has_submodules(self.scope[0]))

    @property
    def is_user_code(self) -> bool:
        """Whether it is several ops of a user's own module or loss function."""
        owner = self.scope[0] if self.label and self.scope else ""
        if isinstance(owner, str):
            return owner == LOSS_SCOPE_NAME
        return not type(owner).__module__.startswith("tinygrad_mlp.")


def fold_nodes(nodes: list[Node], paths: ModulePaths, fold: bool | None) -> list[NodeGroup]:
    """Group `nodes` by layer, and then by enclosing modules until MAX_GROUP_COUNT is met."""
    if fold is False or (fold is None and len(nodes) <= MAX_UNFOLDED_NODE_COUNT):
        return [NodeGroup("", [node]) for node in nodes]
    groups = group_by_layer(nodes, paths)
    depths = [len(list_scopes(group.scope)) for group in groups]
    for depth in range(max(depths, default=0) - 2, 0, -1):
        groups = groups if len(groups) <= MAX_GROUP_COUNT else _group_at_depth(nodes, paths, depth)
    if len(groups) <= MAX_GROUP_COUNT:
        return groups
    count = MAX_GROUP_COUNT // 4  # of the groups that stay at each end
    middle = [node for group in groups[count:-count] for node in group.nodes]
    return [*groups[:count], NodeGroup(f"{len(middle)} more ops", middle), *groups[-count:]]


def group_by_layer(nodes: list[Node], paths: ModulePaths) -> list[NodeGroup]:
    return _group_by_scope(nodes, paths, lambda node: find_layer_scope(node.scope))


def split_group(group: NodeGroup, paths: ModulePaths) -> list[NodeGroup]:
    """Return the functions and ops that the layer of `group` calls."""
    depth = len(list_scopes(group.scope))
    return _group_by_scope(group.nodes, paths, lambda n: [*list_scopes(n.scope), None][depth])


def _group_at_depth(nodes: list[Node], paths: ModulePaths, depth: int) -> list[NodeGroup]:
    """Group by layer, or by the enclosing module at `depth` for the layers below that."""

    def get_scope(node: Node) -> Any:
        layer = find_layer_scope(node.scope)
        scopes = list_scopes(layer or node.scope)
        return scopes[depth] if len(scopes) > depth else layer

    return _group_by_scope(nodes, paths, get_scope)


def _group_by_scope(nodes: list[Node], paths: ModulePaths, get_scope: Any) -> list[NodeGroup]:
    groups = []
    for _, run in itertools.groupby(nodes, lambda node: id(get_scope(node) or node)):
        first, *others = run
        scope = get_scope(first)
        label = format_owner(scope[0], paths) if others else ""
        groups.append(NodeGroup(label, [first, *others], scope))
    return groups
