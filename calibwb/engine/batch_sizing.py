"""Choose the thread count, batch size and shard size for a graph."""

import os
from weakref import WeakKeyDictionary

import psutil
import torch

from calibwb.graph.cost_model import count_flops
from calibwb.graph.ir import Graph

# By device type, the maximum element count of a batch's largest tensor, and the maximum batch size.
# A CPU's batch should fit its cache; a GPU's should amortize the kernel launch overhead.
_BATCH_LIMITS = {"cpu": (2**19, 512), "cuda": (2**26, 1024)}
# If a batch's mean tensor is smaller than this, dispatching an op costs more than running it.
_MIN_MEAN_ELEMENTS = 2**15
# If it is smaller than this, a batch takes no longer than each of its halves, and two threads contend for the GIL.
_MIN_SPLIT_MEAN_ELEMENTS = 2**13
_SHARD_FLOPS = 2e11
_SHARD_BYTES = 2**22
_MAX_SHARD_SIZE = 1024
# The cost of writing one output element, in FLOPs.
_FLOPS_PER_ELEMENT = 100
_OP_FLOPS_PER_THREAD = 10**7

_sample_flops_by_graph: WeakKeyDictionary[Graph, int] = WeakKeyDictionary()


def count_cpu_cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_available_memory_bytes(graph: Graph, device: str, memory_limit: int | None) -> int:
    """Return the bytes that batches may use on `device`: what `memory_limit` leaves, or half of the free memory."""
    if device == "cpu":
        used_bytes = psutil.Process().memory_info().rss
        free_bytes = psutil.virtual_memory().available
    else:
        used_bytes = torch.cuda.memory_allocated(device)
        free_bytes = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - used_bytes
    return memory_limit - used_bytes - 2 * _count_weight_bytes(graph) if memory_limit else free_bytes // 2


def choose_thread_and_batch_size(
    graph: Graph, device: str, available_bytes: int, requested_batch_size: int | None, gradients: bool
) -> tuple[int, int]:
    """Return the thread count and each thread's batch size, for a pass with or without `gradients`."""
    sizes = _list_tensor_sizes(graph)
    # Every pass holds a few working tensors. One with gradients also holds every activation and its gradient.
    sample_bytes = 8 * sum(sizes) + 48 * max(sizes) if gradients else max(sum(sizes), 64 * max(sizes))
    sample_capacity = max(available_bytes // sample_bytes, 1)
    thread_count = min(count_cpu_cores() if device == "cpu" else 1, sample_capacity)
    if any(graph.types[name].shape is None for name in graph.producers):
        # Tensors with data-dependent shapes cannot be stacked.
        return thread_count, 1
    max_elements, max_batch_size = (
        limit // (4 if gradients else 1) for limit in _BATCH_LIMITS[device.partition(":")[0]]
    )
    preferred_batch_size = max(
        max_elements // max(sizes),
        # Weights are read once per batch, so large ones justify a batch that exceeds the cache.
        _count_weight_bytes(graph) // sample_bytes // 2,
        _MIN_MEAN_ELEMENTS * len(sizes) // sum(sizes),
    )
    batch_size = requested_batch_size or max(
        min(preferred_batch_size, sample_capacity // thread_count, max_batch_size), 1
    )
    # Threads contend for the GIL between ops, so short ops do not benefit from many threads.
    return min(thread_count, max(_count_useful_threads(graph, batch_size), 2)), batch_size


def choose_intra_op_thread_count(graph: Graph, batch_size: int) -> int:
    """Return the torch thread count for one batch at a time. Between short ops, further threads only spin."""
    return max(min(_count_useful_threads(graph, batch_size), torch.get_num_threads()), 1)


def _count_useful_threads(graph: Graph, batch_size: int) -> int:
    mean_op_flops = batch_size * estimate_sample_flops(graph) // (len(graph.inputs) + len(graph.producers))
    return mean_op_flops // _OP_FLOPS_PER_THREAD


def choose_min_batch_size(graph: Graph) -> int:
    """Return the sample count below which dividing a batch among workers saves no time."""
    sizes = _list_tensor_sizes(graph)
    return _MIN_SPLIT_MEAN_ELEMENTS * len(sizes) // sum(sizes)


def choose_shard_size(graph: Graph) -> int:
    """Return a sample count that takes one or two seconds, which bounds the work that an interruption loses."""
    input_bytes = 4 * sum(map(graph.get_size, graph.inputs)) + 1
    return int(min(_SHARD_FLOPS / estimate_sample_flops(graph), _SHARD_BYTES / input_bytes, _MAX_SHARD_SIZE)) or 1


def _list_tensor_sizes(graph: Graph) -> list[int]:
    return [graph.get_size(name) for name in (*graph.inputs, *graph.producers)]


def _count_weight_bytes(graph: Graph) -> int:
    return sum(array.nbytes for array in graph.constants.values())


def estimate_sample_flops(graph: Graph) -> int:
    if graph not in _sample_flops_by_graph:
        costs = (count_flops(graph, node) + _FLOPS_PER_ELEMENT * graph.get_size(node.output) for node in graph.nodes)
        _sample_flops_by_graph[graph] = sum(costs) or 1
    return _sample_flops_by_graph[graph]
