"""Matrix products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from calibwb.engine.ops.registry import broadcast_samples, register_op, require_supported

# Below this many rows, repacking the weights for oneDNN costs more than it saves.
_MIN_ONEDNN_ROWS = 16
# Below this many multiplications, oneDNN's call overhead exceeds its gain.
_MIN_ONEDNN_MULTIPLICATIONS = 2**21


def _run_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


class _OneDnnLinear(torch.autograd.Function):
    """Torch's default BLAS runs at half speed on AMD processors; its oneDNN kernel does not, but has no gradient."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        context.x = x if weight.requires_grad else None
        return _run_onednn_linear(x, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return compute_linear_gradients(gradients[0], context.x, context.weight, context.needs_input_grad)


def compute_linear_gradients(
    gradient: Tensor, x: Tensor, weight: Tensor, is_needed: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """Return the gradients of `linear` for the rows `x`, the weight and the bias, each only if `is_needed`."""
    return (
        linear(gradient, weight.detach().t()) if is_needed[0] else None,
        linear(gradient.t(), x.detach().t()) if is_needed[1] else None,
        gradient.sum(0) if is_needed[2] else None,
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`."""
    has_enough_rows = x.numel() >= _MIN_ONEDNN_ROWS * x.shape[-1] > 0
    is_large = has_enough_rows and x.numel() * len(weight) >= _MIN_ONEDNN_MULTIPLICATIONS
    if is_large and x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        run_linear = _OneDnnLinear.apply if _needs_gradient(x, weight, bias) else _run_onednn_linear
        rows = run_linear(x.reshape(-1, x.shape[-1]).contiguous(), weight, bias)
        return rows.view(*x.shape[:-1], -1)
    return functional.linear(x, weight, bias)


@register_op("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if b.ndim == 2:
        return matmul(a, b.unsqueeze(-1)).squeeze(-1)
    if a.ndim == 2:
        return matmul(a.unsqueeze(-2), b).squeeze(-2)
    rank = max(a.ndim, b.ndim)
    a, b = (x.reshape(len(x), *[1] * (rank - x.ndim), *x.shape[1:]) for x in (a, b))
    return a @ b


@register_op("Gemm", weights=(1, 2))
def gemm(a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float = 1, beta: float = 1, **attrs: int) -> Tensor:
    a = a.mT if attrs.get("transA") else a
    weight = b if attrs.get("transB") else b.t()
    if alpha == beta == 1 and (c is None or c.shape == weight.shape[:1]):
        return linear(a, weight, c)
    product = linear(a, weight) * alpha
    return product if c is None else product + beta * c


@register_op("Einsum")
def einsum(*tensors: Tensor, equation: str) -> Tensor:
    terms, arrow, output_term = equation.replace(" ", "").partition("->")
    require_supported(arrow and "Z" not in equation)
    return torch.einsum(f"Z{terms.replace(',', ',Z')}->Z{output_term}", *broadcast_samples(*tensors))
