"""Diagnostics that commands return with their results."""

from collections.abc import Iterable
from typing import Literal, get_args

from calibwb.common.record import FrozenModel, Message

Severity = Literal["error", "warning", "note"]
Basis = Literal["measured", "documented", "reported", "inferred"]


class Finding(FrozenModel):
    """One diagnostic about a model or its data. `basis` is the source of the vendor rule that it applies."""

    code: str
    severity: Severity
    where: str
    message: Message
    fix: Message = ""
    basis: Basis | None = None

    @property
    def title(self) -> str:
        """The code, followed by the location and the basis where they are set."""
        location = f" at {self.where}" if self.where else ""
        basis = f" ({self.basis} rule)" if self.basis else ""
        return f"{self.code}{location}{basis}"


def create_finding(severity: Severity, code: str, where: str, message: str, fix: str = "") -> Finding:
    """Return a Finding from positional arguments."""
    return Finding(code=code, severity=severity, where=where, message=message, fix=fix)


def sort_by_severity(findings: Iterable[Finding]) -> list[Finding]:
    """Return `findings` in the order error, warning, note."""
    return sorted(findings, key=lambda item: get_args(Severity).index(item.severity))
