"""A run's layers as a tree of modules, and as a Graphviz graph in which each module is expanded or collapsed."""

import html
import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calibwb.common.hashing import hash_text
from calibwb.report.charts import BLUE, GRAY
from calibwb.report.formatting import format_percentage
from calibwb.study.schema import LayerErrorMetrics

# A module with more children is divided into ranges of consecutive ones, as is a model without module names.
_MAX_CHILDREN = 16
_MAX_LABEL_LENGTH = 40
_RANGE_SEPARATOR = " … "
# The fill colours at these shares of the error. Dark text is legible on all of them.
COLOR_STOPS = {0.0: "#eef1f5", 0.02: "#fdf0c2", 0.1: "#fdc777", 0.3: "#f9935c", 1.0: "#ee5a52"}


@dataclass(frozen=True, eq=False)
class ModuleNode:
    """A layer, if it has no `children`, or else a module or a range. `layers` are in execution order."""

    name: str
    layers: tuple[LayerErrorMetrics, ...]
    children: tuple["ModuleNode", ...] = ()

    @cached_property
    def id(self) -> str:
        """A token for the URL and the SVG, which contains none of the model's text."""
        return "n" + hash_text(f"{self.name}\0{self.layers[0].name}\0{len(self.layers)}")[:10]

    @cached_property
    def share(self) -> float:
        return sum(layer.share for layer in self.layers)

    def walk_subtree(self) -> Iterator["ModuleNode"]:
        yield self
        for child in self.children:
            yield from child.walk_subtree()

    def list_visible_nodes(self, expanded: Collection[str]) -> list["ModuleNode"]:
        """Return the layers and collapsed modules below this node, if the modules `expanded` show their children."""
        return [
            node
            for child in self.children
            for node in (child.list_visible_nodes(expanded) if child.children and child.id in expanded else [child])
        ]


def build_module_tree(layers: Sequence[LayerErrorMetrics]) -> ModuleNode:
    """Return the root of the tree that the "." and "/" in the layers' names describe."""
    ordered = tuple(sorted(layers, key=lambda layer: layer.position))
    return ModuleNode("", ordered, _build_children(ordered, depth=1))


def _get_prefix(name: str, depth: int) -> str:
    ends = [match.end() for match in re.finditer(r"[^./]+", name)]
    return name[: ends[depth - 1]] if depth < len(ends) else name


def _build_children(layers: Sequence[LayerErrorMetrics], depth: int) -> tuple[ModuleNode, ...]:
    groups: dict[str, list[LayerErrorMetrics]] = {}
    for layer in layers:
        groups.setdefault(_get_prefix(layer.name, depth), []).append(layer)
    nodes = [_build_node(name, group, depth) for name, group in groups.items()]
    if len(nodes) == 1 and nodes[0].children:
        return nodes[0].children
    while len(nodes) > _MAX_CHILDREN:
        size = min(math.ceil(math.sqrt(len(nodes))), _MAX_CHILDREN)
        nodes = [_join_range(nodes[start : start + size]) for start in range(0, len(nodes), size)]
    return tuple(nodes)


def _build_node(name: str, layers: list[LayerErrorMetrics], depth: int) -> ModuleNode:
    if len(layers) == 1:
        return ModuleNode(layers[0].name, (layers[0],))
    # A module that holds only one submodule takes that submodule's name.
    while len(prefixes := {_get_prefix(layer.name, depth + 1) for layer in layers}) == 1:
        name = prefixes.pop()
        depth += 1
    return ModuleNode(name, tuple(layers), _build_children(layers, depth + 1))


def _join_range(nodes: list[ModuleNode]) -> ModuleNode:
    if len(nodes) == 1:
        return nodes[0]
    layers = tuple(layer for node in nodes for layer in node.layers)
    ends = (nodes[0].name.split(_RANGE_SEPARATOR)[0], nodes[-1].name.split(_RANGE_SEPARATOR)[-1])
    return ModuleNode(_RANGE_SEPARATOR.join(ends), layers, tuple(nodes))


def select_default_modules(root: ModuleNode, max_added_count: int) -> set[str]:
    """Return the modules to expand, largest share first, which add at most `max_added_count` visible nodes."""
    expanded: set[str] = set()
    while True:
        visible = root.list_visible_nodes(expanded)
        worst = max(visible, key=lambda node: node.share if node.children else -1)
        if not worst.children or len(visible) + len(worst.children) - 1 > len(root.children) + max_added_count:
            return expanded
        expanded.add(worst.id)


def find_ancestors(root: ModuleNode, layer_name: str) -> set[str]:
    """Return the modules that must be expanded to show the layer `layer_name`."""
    modules = (node for node in root.walk_subtree() if node.children and node is not root)
    return {node.id for node in modules if any(layer.name == layer_name for layer in node.layers)}


def list_edges(visible: Sequence[ModuleNode]) -> list[tuple[ModuleNode, ModuleNode]]:
    """Return each pair of `visible` nodes of which the second reads a tensor of the first."""
    owners = {layer.name: node for node in visible for layer in node.layers}
    pairs = ((owners.get(name), node) for node in visible for layer in node.layers for name in layer.reads)
    return list(dict.fromkeys((source, node) for source, node in pairs if source is not None and source is not node))


def format_dot(root: ModuleNode, expanded: Collection[str], selected_layer: str) -> str:
    """Return the graph in the DOT language. Each SVG node and cluster has the `id` of its ModuleNode."""
    visible = root.list_visible_nodes(expanded)
    selected = (node for node in visible if not node.children and node.name == selected_layer)
    lines = [
        'digraph "" {',
        f'graph [bgcolor=transparent, ranksep=0.24, nodesep=0.2, fontname=Helvetica, fontsize=11, fontcolor="{GRAY}"]',
        f'node [fontname=Helvetica, fontsize=11, fontcolor="#16181d", color="{GRAY}", height=0.3, margin="0.16,0.05"]',
        f'edge [color="{GRAY}", arrowsize=0.6, tooltip=" "]',
        'tooltip=" "',
        *_format_children(root, expanded, ""),
        *(f'{node.id} [penwidth=4, color="{BLUE}"]' for node in selected),
        *(f"{source.id} -> {destination.id}" for source, destination in list_edges(visible)),
        "}",
    ]
    return "\n".join(lines)


def _shorten_name(name: str, module_name: str) -> str:
    """Return the end of `name`, relative to the enclosing module. `name` may be a range."""
    parts = [part.removeprefix(module_name).lstrip("./") or part for part in name.split(_RANGE_SEPARATOR)]
    relative = _RANGE_SEPARATOR.join(parts)
    return relative if len(relative) <= _MAX_LABEL_LENGTH else "…" + relative[-_MAX_LABEL_LENGTH:]


def _format_children(parent: ModuleNode, expanded: Collection[str], module_name: str) -> Iterator[str]:
    """`module_name` is the name of `parent`, or for a range that of the module around it."""
    for node in parent.children:
        name = _escape_text(_shorten_name(node.name, module_name))
        share = _escape_text(format_percentage(node.share))
        identity = f'id={node.id} tooltip="{_escape_text(node.name)}"'
        if node.children and node.id in expanded:
            yield f'subgraph cluster_{node.id} {{ {identity} label="{name} · {share}" labeljust=l'
            yield f'style="rounded,filled" color="{GRAY}" fillcolor="{GRAY}14"'
            yield from _format_children(node, expanded, module_name if _RANGE_SEPARATOR in node.name else node.name)
            yield "}"
            continue
        if node.children:
            appearance = f'shape=box3d style=filled label="+ {name}\\n{len(node.layers)} layers · {share}"'
        else:
            appearance = (
                f'shape=box style="rounded,filled" label="{name}\\n{_escape_text(node.layers[0].op)} · {share}"'
            )
        yield f'{node.id} [{identity} {appearance} fillcolor="{compute_fill_color(node.share)}"]'


def _escape_text(text: str) -> str:
    """Return `text` for a quoted DOT string, in which Graphviz expands backslash escapes and HTML entities."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return html.escape(printable.replace("\\", "\\\\"))


def compute_fill_color(share: float) -> str:
    """Interpolate between the COLOR_STOPS."""
    channels = np.array([list(bytes.fromhex(color[1:])) for color in COLOR_STOPS.values()]).T
    return "#" + bytes(round(np.interp(share, list(COLOR_STOPS), channel)) for channel in channels).hex()
