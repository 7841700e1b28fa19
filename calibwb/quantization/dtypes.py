"""Quantized data types, with their bit widths and limits."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np


@dataclass(frozen=True)
class QuantDType:
    """A format whose values use `bits` bits of the NumPy type `name`, which plan.json stores."""

    name: str
    bits: int
    is_integer: bool
    is_signed: bool

    @property
    def is_8_bit(self) -> bool:
        return self.bits == 8

    @property
    def is_16_bit(self) -> bool:
        """Whether this is a mixed-precision type: int16, uint16 or float16."""
        return self.bits == 16

    @property
    def level_count(self) -> int:
        """The number of bit patterns: 256 for 8 bits."""
        return 1 << self.bits

    @property
    def limits(self) -> tuple[int, int]:
        """The smallest and largest finite value."""
        if not self.is_integer:
            info = np.finfo(self.name)
            return int(info.min), int(info.max)
        low = -self.level_count // 2 if self.is_signed else 0
        return low, low + self.level_count - 1

    @property
    def symmetric_zero_point(self) -> int:
        """The zero point of a symmetric encoding: 0 for int8, 128 for uint8."""
        return 0 if self.is_signed else self.level_count // 2

    @property
    def symmetric_limit(self) -> int:
        """The largest `abs(q - zero_point)` of a symmetric encoding: 127 for 8 bits."""
        return self.level_count // 2 - 1

    def compute_scale(self, low: Any, high: Any, symmetric: bool = False) -> Any:
        """Return the scale that covers [low, high], a range that includes zero. Arrays broadcast."""
        if symmetric:
            return np.maximum(-low, high) / self.symmetric_limit
        return (high - low) / (self.level_count - 1)

    def with_bits(self, bits: int) -> "QuantDType":
        """Return the format that uses only `bits` bits of the same storage, as 7-bit weights do."""
        return replace(self, bits=bits)


@cache
def get_dtype(name: str) -> QuantDType:
    """Return the format that fills the NumPy type `name`, such as "int8" or "float16"."""
    storage = np.dtype(name)
    return QuantDType(name, 8 * storage.itemsize, is_integer=storage.kind in "iu", is_signed=storage.kind != "u")


INT8 = get_dtype("int8")
