"""Find the outputs whose rows TopK or NonMaxSuppression selected, so that their order carries no meaning."""

import logging
import math
from dataclasses import dataclass

import numpy as np

from calibwb.graph import op_traits
from calibwb.graph.ir import Graph, Node, Shape
from calibwb.graph.ort_runner import run_node

logger = logging.getLogger(__name__)

_NMS = "NonMaxSuppression"
_MIN_PADDED_ROWS = 8
_SELECTORS = ("TopK", _NMS)
_ROW_OPS = {
    *op_traits.MOVEMENT,
    *op_traits.ELEMENTWISE,
    *op_traits.REDUCTIONS,
    *("Concat", "Pad", "Compress", "NonZero", "ArgMax", "Softmax"),
}


@dataclass(frozen=True)
class SetGroup:
    """Outputs that describe the same rows, such as boxes, scores and classes.

    Attributes:
        axes: The axis of the rows in each output.
        set_count: The number of independent sets in one sample, which the leading axes index.
    """

    axes: dict[str, int]
    set_count: int = 1


def find_selected_tensors(graph: Graph) -> dict[str, Node]:
    """Return the last TopK or NonMaxSuppression node for each tensor that holds one row for each selected item."""
    selectors: dict[str, Node] = {}
    positions = {node: index for index, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        sources = [selectors[name] for name in node.dependencies if name in selectors]
        if node.domain or not (node.op in _SELECTORS or (sources and node.op in _ROW_OPS)):
            continue
        selector = node if node.op in _SELECTORS else max(sources, key=positions.__getitem__)
        for name in filter(None, node.outputs):
            if graph.types[name].shape is None or _find_static_axis(graph, selector, name) is not None:
                selectors[name] = selector
    return selectors


def find_set_groups(graph: Graph) -> list[SetGroup]:
    selectors = find_selected_tensors(graph)
    names = [name for name in graph.outputs if name in selectors and graph.get_dtype(name).kind in "biuf"]
    dynamic_axes = _find_dynamic_axes(graph, [name for name in names if graph.types[name].shape is None])
    groups: dict[Node, SetGroup] = {}
    for name in names:
        selector = selectors[name]
        is_static = graph.types[name].shape is not None
        axis = _find_static_axis(graph, selector, name) if is_static else dynamic_axes.get(name)
        if axis is not None:
            groups.setdefault(selector, SetGroup({}, _count_sets(graph, selector))).axes[name] = axis
    # The order of a ranking of all items is its only content.
    return [group for selector, group in groups.items() if len(group.axes) > 1 or not _selects_all(graph, selector)]


def _selects_all(graph: Graph, selector: Node) -> bool:
    shape = graph.get_shape(selector.output)
    return bool(shape) and shape == graph.get_shape(selector.get_input(0))


def _find_padded_axis(shape: Shape) -> int | None:
    """Return the axis of rows that are padded to a fixed count. A short axis holds the fields of one box."""
    return int(np.argmax(shape)) if max(shape, default=0) >= _MIN_PADDED_ROWS else None


def _count_sets(graph: Graph, selector: Node) -> int:
    shape = graph.get_shape(selector.output)
    if selector.op == _NMS or not shape:
        return 1
    return math.prod(shape[: selector.attrs.get("axis", -1)])


def _find_static_axis(graph: Graph, selector: Node, name: str) -> int | None:
    """Return the axis of the tensor `name` that indexes the items of `selector`, or None if it has none."""
    shape = graph.get_shape(name)
    selected_shape = graph.get_shape(selector.output)
    if selector.op == _NMS or not selected_shape:
        return _find_padded_axis(shape)
    selected_axis = selector.attrs.get("axis", -1) % len(selected_shape)
    row_count = selected_shape[selected_axis]
    if row_count < 2 or math.prod(selected_shape[selected_axis + 1 :]) > 1:
        return None
    set_count = _count_sets(graph, selector)
    axes = (axis for axis, size in enumerate(shape) if size == row_count)
    return next((axis for axis in axes if set_count in (1, math.prod(shape[:axis]))), None)


def _find_dynamic_axes(graph: Graph, names: list[str]) -> dict[str, int | None]:
    """Return the axis of each output in `names` that grows when one more box is selected."""
    try:
        few, more = (_compute_shapes(graph, names, box_count) for box_count in (2, 3))
    except Exception as error:  # ONNX Runtime's errors have no common base class.
        logger.info("The rows of %s are compared by position, as their axis is unknown: %s", names, error)
        return {}
    axes = {}
    for name in names:
        differing = [axis for axis, sizes in enumerate(zip(few[name], more[name], strict=True)) if len(set(sizes)) > 1]
        axes[name] = differing[0] if differing else _find_padded_axis(more[name])
    return axes


def _compute_shapes(graph: Graph, names: list[str], box_count: int) -> dict[str, Shape]:
    """Run the nodes of data-dependent shape on ones, with `box_count` boxes from each NonMaxSuppression."""

    def is_dynamic(node: Node) -> bool:
        # A static integer tensor may be a shape that is computed from the number of boxes.
        return any(graph.types[name].shape is None for name in node.outputs if name) or (
            node in downstream and not graph.is_float(node.output)
        )

    downstream = graph.find_downstream_nodes(node.output for node in graph.nodes if node.op == _NMS)
    nodes = graph.find_upstream_nodes(names, is_dynamic)
    values = dict(graph.constants)
    for node in filter(nodes.__contains__, graph.nodes):
        if node.op == _NMS:
            values[node.output] = np.zeros((box_count, 3), np.int64)
            continue
        for name in node.dependencies:
            if name not in values:
                values[name] = np.full(graph.get_shape(name), graph.is_float(name), graph.get_dtype(name))
        values |= run_node(node, values, graph.opsets)
    return {name: values[name].shape for name in names}
