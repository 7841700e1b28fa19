"""GPTQ (Frantar et al., 2022): round weights one input at a time, and update the rest to compensate."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from calibwb.common import progress
from calibwb.engine.ops.matmul import linear
from calibwb.engine.ops.sliding_window import extract_patches
from calibwb.graph.fusion import FusedLayer
from calibwb.graph.ir import Arrays, Graph
from calibwb.quantization.qparams import Encoding
from calibwb.tuning.candidate import Candidate
from calibwb.tuning.channel_groups import get_exclusive_weight

_MAX_SAMPLES = 128
_MAX_INPUT_WIDTH = 8192
_MIN_CHUNK_ELEMENTS = 2**27
_DAMPING = 0.01
_BLOCK_SIZE = 128
_MAX_DEPTHWISE_POSITIONS = 256


@dataclass(frozen=True)
class _RoundedLayer:
    """A layer's weight, its output axis, the number of inputs to each output, and 1 or, if depthwise, its channels."""

    layer: FusedLayer
    weight: str
    output_axis: int
    input_width: int
    group_count: int


def round_weights(candidate: Candidate) -> Iterator[Candidate]:
    """Round the 8-bit weights of every dense layer, and of every ungrouped or depthwise Conv."""
    encodings = candidate.build_plan().constants
    rounded = Arrays()
    for chunk in _split_into_chunks(candidate.graph, _find_rounded_layers(candidate, encodings)):
        key = f"rounding {[item.weight for item in chunk]} {candidate.cache_key}"
        rounded |= candidate.session.load_or_compute(key, partial(_round_chunk, candidate, chunk, encodings))
    if rounded:
        yield replace(candidate, adjusted=candidate.adjusted | rounded, detail=f"{len(rounded)} layers")


def _find_rounded_layers(candidate: Candidate, encodings: dict[str, Encoding]) -> Iterator[_RoundedLayer]:
    graph = candidate.graph
    for layer in candidate.session.layers:
        weight = get_exclusive_weight(graph, layer) if layer.stage == "device" else None
        group_count = layer.nodes[0].attrs.get("group", 1)
        if not weight or (group_count > 1 and graph.get_shape(weight.name)[:2] != (group_count, 1)):
            continue
        axis = weight.axis or 0
        if weight.name in encodings and encodings[weight.name].is_8_bit:
            input_width = graph.get_size(weight.name) // graph.get_shape(weight.name)[axis]
            if input_width <= _MAX_INPUT_WIDTH:
                yield _RoundedLayer(layer, weight.name, axis, input_width, group_count)


def _split_into_chunks(graph: Graph, layers: Iterable[_RoundedLayer]) -> Iterator[list[_RoundedLayer]]:
    """Group the layers whose Hessians are held at once.

    Each chunk costs one gradient pass over the model. Its Hessians may be as large as the model's constants, so the
    number of passes depends on the layers' aspect ratios and not on their count.
    """
    max_elements = max(_MIN_CHUNK_ELEMENTS, sum(array.size for array in graph.constants.values()))
    chunk: list[_RoundedLayer] = []
    element_count = 0
    for item in layers:
        if chunk and element_count + item.input_width**2 > max_elements:
            yield chunk
            chunk = []
            element_count = 0
        chunk.append(item)
        element_count += item.input_width**2
    if chunk:
        yield chunk


def _round_chunk(candidate: Candidate, chunk: list[_RoundedLayer], encodings: dict[str, Encoding]) -> Arrays:
    hessians = _accumulate_hessians(candidate, chunk)
    rounded = Arrays()
    for item in chunk:
        progress.report_progress("Rounding weights", len(rounded) + 1, len(chunk))
        name = item.weight
        rows = np.moveaxis(candidate.adjusted.get(name, candidate.graph.constants[name]), item.output_axis, 0)
        quantize = quantize_gptq if item.group_count == 1 else quantize_depthwise_gptq
        result = quantize(rows.reshape(len(rows), -1), hessians.pop(item.layer).squeeze(0), encodings[name])
        rounded[name] = np.ascontiguousarray(np.moveaxis(result.reshape(rows.shape), 0, item.output_axis))
    return rounded


def _accumulate_hessians(candidate: Candidate, chunk: list[_RoundedLayer]) -> dict[FusedLayer, Tensor]:
    """Return each layer's input covariance, with every position weighted by the output's gradient there."""
    session = candidate.session
    hessians = {item.layer: torch.zeros(item.group_count, item.input_width, item.input_width) for item in chunk}
    names = [layer.output for layer in hessians]
    sample_count = len(candidate.select_fit_indices(_MAX_SAMPLES))
    done_count = 0
    for batch in candidate.load_fit_batches(_MAX_SAMPLES):
        done_count += len(batch.indices)
        progress.report_progress("Accumulating Hessians", done_count, sample_count)
        values, _, gradients = candidate.build_objective().compute_gradients(session.build_reference(), batch, names)
        for layer, hessian in hessians.items():
            node = layer.nodes[0]
            x = values[node.inputs[0]].detach()
            gradient = gradients[layer.output]
            if node.op == "Conv":
                x = extract_patches(x, candidate.graph.get_shape(node.inputs[1])[2:], node.attrs)
                gradient = gradient.movedim(2, -1)
            add_covariance = _add_covariance if len(hessian) == 1 else _add_depthwise_covariance
            add_covariance(hessian, x, gradient)
    return hessians


def _add_covariance(hessian: Tensor, x: Tensor, gradient: Tensor) -> None:
    rows = x.reshape(-1, hessian.shape[-1])
    gradient_norms = gradient.norm(dim=-1).reshape(-1, 1).nan_to_num(0, 0)
    if len(gradient_norms) == len(rows) and gradient_norms.any():
        rows = rows * (gradient_norms + 0.1 * gradient_norms.mean())
    columns = rows.nan_to_num(0, 0, 0).t().contiguous()
    hessian += linear(columns, columns).cpu()


def _add_depthwise_covariance(hessian: Tensor, patches: Tensor, gradient: Tensor) -> None:
    """Add the patches of a strided subset of the positions, since each channel's matrix has few entries."""
    channel_count, width, _ = hessian.shape
    spatial_rank = gradient.ndim - 3
    position_count = gradient[0, 0].numel() // channel_count
    stride = max(round((position_count / _MAX_DEPTHWISE_POSITIONS) ** (1 / spatial_rank)), 1)
    positions = (slice(None), slice(None), *[slice(None, None, stride)] * spatial_rank)
    magnitudes = gradient[positions].reshape(-1, channel_count, 1).abs().nan_to_num(0, 0)
    rows = patches[positions].reshape(-1, channel_count, width) * (magnitudes + 0.1 * magnitudes.mean())
    rows = rows.nan_to_num(0, 0, 0).transpose(0, 1).contiguous()
    hessian += (rows.mT @ rows).cpu()


def quantize_depthwise_gptq(weight: np.ndarray, hessians: Tensor, encoding: Encoding) -> np.ndarray:
    """Return the fake-quantized `weight` of shape [channels, kernel size]. Each channel has a Hessian of its own."""
    nearest = replace(encoding, axis=None if encoding.is_per_tensor else 0).fake_quantize(weight)
    mean_diagonals = hessians.diagonal(dim1=1, dim2=2).mean(1).clamp(min=1e-30)
    factors = _compute_inverse_factor(hessians / mean_diagonals[:, None, None])
    if factors is None:
        return nearest
    scale = encoding.scale.astype(np.float32)
    lows, highs = _compute_weight_bounds(weight, nearest, encoding)
    rounded = weight.copy()
    for index in range(weight.shape[1]):
        column = np.clip(np.rint(rounded[:, index] / scale) * scale, lows[:, index], highs[:, index])
        errors = (rounded[:, index] - column) / factors[:, index, index]
        rounded[:, index + 1 :] -= errors[:, None] * factors[:, index, index + 1 :]
        rounded[:, index] = column
    return rounded


def quantize_gptq(weight: np.ndarray, hessian: Tensor, encoding: Encoding) -> np.ndarray:
    """Return the fake-quantized `weight` of shape [outputs, inputs], rounded to nearest if `hessian` is singular."""
    nearest = replace(encoding, axis=None if encoding.is_per_tensor else 0).fake_quantize(weight)
    order = hessian.diagonal().argsort(descending=True)
    factor = _compute_inverse_factor(hessian[order][:, order] / hessian.diagonal().mean().clamp(min=1e-30))
    if factor is None:
        return nearest
    scale = encoding.scale.astype(np.float32)
    lows, highs = (bounds.T[order.numpy()] for bounds in _compute_weight_bounds(weight, nearest, encoding))
    columns = weight.T[order.numpy()]
    for start in range(0, len(columns), _BLOCK_SIZE):
        end = min(start + _BLOCK_SIZE, len(columns))
        errors = np.zeros((end - start, columns.shape[1]), np.float32)
        for index in range(start, end):
            compensated = columns[index] - np.einsum("i,io->o", factor[start:index, index], errors[: index - start])
            columns[index] = np.clip(np.rint(compensated / scale) * scale, lows[index], highs[index])
            errors[index - start] = (compensated - columns[index]) / factor[index, index]
        columns[end:] -= (torch.from_numpy(factor[start:end, end:]).t() @ torch.from_numpy(errors)).numpy()
    return np.asarray(columns[order.argsort().numpy()].T)


def _compute_weight_bounds(
    weight: np.ndarray, nearest: np.ndarray, encoding: Encoding
) -> tuple[np.ndarray, np.ndarray]:
    """Return bounds for each weight that fix the minimum and maximum, so that a compiler derives the same scales."""
    axis = None if encoding.is_per_tensor else 1
    low = nearest.min(axis, keepdims=True)
    high = nearest.max(axis, keepdims=True)
    if encoding.symmetric:
        high = np.maximum(-low, high)
        low = -high
    is_extremum = (weight == weight.min(axis, keepdims=True)) | (weight == weight.max(axis, keepdims=True))
    return np.where(is_extremum, nearest, low), np.where(is_extremum, nearest, high)


def _compute_inverse_factor(hessian: Tensor) -> np.ndarray | None:
    """Damp `hessian` in place, and return the upper Cholesky factor of its inverse, or None if there is none."""
    hessian.diagonal(dim1=-2, dim2=-1).add_(_DAMPING)
    # Factorizing the matrix in reverse order avoids computing the inverse and factorizing again.
    reversed_factor, error_code = torch.linalg.cholesky_ex(hessian.flip(-2, -1))
    if error_code.any():
        return None
    factor = torch.linalg.solve_triangular(reversed_factor.flip(-2, -1), torch.eye(hessian.shape[-1]), upper=True)
    return np.asarray(factor)
