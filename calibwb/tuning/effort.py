"""How much work a search may do: its effort level and its time limit."""

import math
import re
from dataclasses import dataclass, field
from time import monotonic
from typing import Literal, Self, get_args

from calibwb.common.errors import InputError, make_unknown_name_error

EffortName = Literal["fast", "default", "max"]

_SECONDS_PER_UNIT = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_DURATION_PART = r"(\d+(?:\.\d+)?|\.\d+)\s*(sec|min|s|m|h|)\s*"


@dataclass(frozen=True)
class Effort:
    """The limits of one effort level. Without a time limit they count work, not time, so results are reproducible.

    Attributes:
        is_thorough: Whether to split and widen layers, repeat noisy validations, and draw an unused budget's curve.
        round_count: The largest number of distillation rounds.
        max_failed_rounds: Distillation stops after more rounds than this without a gain on the validation split.
        round_epochs: The passes over the training samples in one round, unless a limit below is reached first.
        round_steps: The largest number of optimizer steps for one block in one round.
        round_flops: The largest estimated cost of one round.
    """

    is_thorough: bool
    round_count: int = 0
    max_failed_rounds: int = 0
    round_epochs: int = 0
    round_steps: int = 0
    round_flops: float = 0


EFFORTS: dict[EffortName, Effort] = {
    "fast": Effort(is_thorough=False),
    "default": Effort(is_thorough=True, round_count=3, round_epochs=2, round_steps=96, round_flops=2e12),
    "max": Effort(
        is_thorough=True, round_count=10, max_failed_rounds=2, round_epochs=12, round_steps=1000, round_flops=3e13
    ),
}


def get_effort(name: str) -> Effort:
    for level in get_args(EffortName):
        if level == name:
            return EFFORTS[level]
    raise make_unknown_name_error("effort", str(name), EFFORTS)


@dataclass(frozen=True)
class Deadline:
    """A time limit that counts from its creation."""

    seconds: float = math.inf
    _start: float = field(default_factory=lambda: monotonic())

    @classmethod
    def parse(cls, time_limit: str | float | None) -> Self:
        """Parse seconds, or text such as "90s", "10m" or "1h30m". Raises InputError for anything else."""
        if time_limit is None:
            return cls()
        text = str(time_limit).strip().lower()
        parts = re.findall(_DURATION_PART, text)
        seconds = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts)
        lacks_unit = len(parts) > 1 and not all(unit for _, unit in parts)
        if re.sub(_DURATION_PART, "", text) or lacks_unit or seconds <= 0:
            raise InputError(f"`time_limit={time_limit!r}` is not a positive duration. Write it as 90s, 10m or 1h30m.")
        return cls(seconds)

    @property
    def remaining_seconds(self) -> float:
        return self.seconds - (monotonic() - self._start)

    @property
    def elapsed_fraction(self) -> float:
        return (monotonic() - self._start) / self.seconds if self.seconds > 0 else 1

    def take_fraction(self, fraction: float) -> "Deadline":
        """Return the deadline after `fraction` of the remaining time."""
        return Deadline(fraction * self.remaining_seconds)


@dataclass(frozen=True)
class SearchSettings:
    """What all candidates of one search share. With `imports_ranges`, the compiler takes the tuned ranges."""

    effort: Effort = EFFORTS["default"]
    deadline: Deadline = field(default_factory=Deadline)
    imports_ranges: bool = False
