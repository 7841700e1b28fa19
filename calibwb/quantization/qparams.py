"""Quantization parameters: compute a scale and zero point from a range, quantize and dequantize."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from calibwb.graph.passes.canonicalize import reshape_for_broadcast
from calibwb.quantization.dtypes import QuantDType, get_dtype

Rounding = Literal["even", "away"]

_FLOAT32_SIGNIFICAND_BITS = 24


@dataclass(frozen=True, eq=False)
class Encoding:
    """`x = scale * (q - zero)` with `q` of `dtype`, per tensor or per channel along `axis`.

    The dtype float16 denotes a cast, and has scale 1. The field names are keys of plan.json.
    """

    dtype: str
    scale: np.ndarray
    zero: np.ndarray
    axis: int | None = None
    symmetric: bool = False

    @property
    def quant_dtype(self) -> QuantDType:
        return get_dtype(self.dtype)

    @property
    def is_integer(self) -> bool:
        return self.quant_dtype.is_integer

    @property
    def bits(self) -> int:
        return self.quant_dtype.bits

    @property
    def is_8_bit(self) -> bool:
        return self.quant_dtype.is_8_bit

    @property
    def is_16_bit(self) -> bool:
        return self.quant_dtype.is_16_bit

    @property
    def is_per_tensor(self) -> bool:
        return self.axis is None

    @property
    def limits(self) -> tuple[int, int]:
        return self.quant_dtype.limits

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The smallest and largest representable value, beyond which the quantizer saturates."""
        low, high = self.limits
        return self.scale * (low - self.zero), self.scale * (high - self.zero)

    @property
    def range(self) -> tuple[np.ndarray, np.ndarray]:
        """The range from which a compiler would derive this scale."""
        low, high = self.bounds
        return (-high, high) if self.symmetric else (low, high)

    def broadcast_params(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the scale and zero point as float32, shaped to broadcast against an array of `rank` axes."""
        scale = self.scale.astype(np.float32)
        zero_point = self.zero.astype(np.float32)
        if self.axis is None:
            return scale, zero_point
        return reshape_for_broadcast(scale, self.axis, rank), reshape_for_broadcast(zero_point, self.axis, rank)

    def quantize_without_zero_point(self, x: np.ndarray, rounding: Rounding = "even") -> np.ndarray:
        """Return `q - zero` for each value, as floats."""
        scale, zero_point = self.broadcast_params(x.ndim)
        if self.bits > _FLOAT32_SIGNIFICAND_BITS:
            x = x.astype(np.float64)
        ratio = np.asarray(x / scale)
        rounded = np.rint(ratio, out=ratio) if rounding == "even" else np.trunc(ratio + np.copysign(0.5, ratio))
        low, high = (limit - zero_point.astype(ratio.dtype) for limit in self.limits)
        return np.clip(rounded, low, high, out=ratio)

    def quantize(self, x: np.ndarray, rounding: Rounding = "even") -> np.ndarray:
        if not self.is_integer:
            return x.astype(np.float16)
        _, zero_point = self.broadcast_params(x.ndim)
        return np.asarray(self.quantize_without_zero_point(x, rounding) + zero_point).astype(self.dtype)

    def fake_quantize(self, x: np.ndarray, rounding: Rounding = "even") -> np.ndarray:
        """Return `dequantize(quantize(x))` as float32."""
        if not self.is_integer:
            return x.astype(np.float16).astype(np.float32)
        scale, _ = self.broadcast_params(x.ndim)
        quantized = np.asarray(self.quantize_without_zero_point(x, rounding), np.float32)
        return np.multiply(quantized, scale, out=quantized)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"scale": self.scale.tolist(), "zero": self.zero.tolist()}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Encoding":
        return cls(
            values["dtype"], np.array(values["scale"]), np.array(values["zero"]), values["axis"], values["symmetric"]
        )


FLOAT16 = Encoding("float16", np.array(1.0), np.array(0))


def compute_encoding(
    low: Any, high: Any, dtype: str, symmetric: bool, axis: int | None = None, bits: int | None = None
) -> Encoding:
    """Return the encoding that covers [low, high] and zero. `bits` restricts it to fewer bits than `dtype` has."""
    quant_dtype = get_dtype(dtype).with_bits(bits) if bits else get_dtype(dtype)
    if not quant_dtype.is_integer:
        return FLOAT16
    low = np.minimum(np.asarray(low, np.float64), 0)
    high = np.maximum(np.asarray(high, np.float64), 0)
    scale = quant_dtype.compute_scale(low, high, symmetric)
    # An all-zero channel takes the smallest scale of the others, so that its bias keeps its precision.
    is_normal = scale >= np.finfo(np.float32).tiny
    scale = np.where(is_normal, scale, scale[is_normal].min() if is_normal.any() else 1.0)
    if symmetric:
        zero_point = np.full(scale.shape, quant_dtype.symmetric_zero_point)
    else:
        zero_point = np.rint(quant_dtype.limits[0] - low / scale).astype(np.int64)
    return Encoding(dtype, scale, np.asarray(zero_point), axis, symmetric)


def compute_min_max(array: np.ndarray, axis: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and maximum of each slice along `axis`, or of the whole array."""
    reduced_axes = tuple(index for index in range(array.ndim) if index != axis)
    return array.min(axis=reduced_axes), array.max(axis=reduced_axes)
