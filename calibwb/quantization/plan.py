"""The quantization plan: each tensor's encoding, or the reason it stays float."""

import json
from dataclasses import dataclass, field, fields
from functools import cached_property

from calibwb.graph.ir import Arrays
from calibwb.quantization.qparams import Encoding, Rounding


@dataclass(frozen=True)
class QuantizationPlan:
    """The encodings of one model. The field names are the keys of plan.json.

    Attributes:
        activations: The encoding of each activation that has its own quantizer.
        constants: The encoding of each quantized weight and bias.
        moved: For each output of a data-movement op, the activation whose encoding it shares.
        floats: For each activation that is not quantized, one of the reasons in `float_exclusions`.
        rounding: How ties are rounded.
    """

    activations: dict[str, Encoding] = field(default_factory=dict)
    constants: dict[str, Encoding] = field(default_factory=dict)
    moved: dict[str, str] = field(default_factory=dict)
    floats: dict[str, str] = field(default_factory=dict)
    rounding: Rounding = "even"

    def get_encoding(self, name: str) -> Encoding | None:
        """Return the encoding of `name`, or None if it is float or a rearranged per-channel tensor."""
        encoding = self.activations.get(self.moved.get(name, name))
        return encoding if encoding and (encoding.axis is None or name not in self.moved) else None

    def fake_quantize_constants(self, constants: Arrays) -> Arrays:
        """Return `dequantize(quantize(x))` for each of `constants` that the plan quantizes."""
        return {
            name: encoding.fake_quantize(constants[name], self.rounding) for name, encoding in self.constants.items()
        }

    @cached_property
    def json(self) -> str:
        return json.dumps({item.name: getattr(self, item.name) for item in fields(self)}, default=Encoding.to_json)

    @classmethod
    def from_json(cls, text: str) -> "QuantizationPlan":
        values = json.loads(text)
        for key in ("activations", "constants"):
            values[key] = {name: Encoding.from_json(entry) for name, entry in values[key].items()}
        return cls(**values)
