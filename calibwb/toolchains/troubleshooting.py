"""Extract the cause of a failure from a tool's output, and look it up in troubleshooting.toml."""

import re
from pathlib import Path

from calibwb.common.formatting import replace_control_characters
from calibwb.common.record import FrozenModel, Message, read_toml

_TABLE_PATH = Path(__file__).with_suffix(".toml")
_ERROR_LINE = re.compile(r"[\w.]*(error|exception)\b|E \w+: ", re.IGNORECASE)
_SEARCHED_LINE_COUNT = 80
_MAX_LINE_LENGTH = 300


class KnownFailure(FrozenModel):
    """One row of the table in docs/troubleshooting.md.

    Attributes:
        message: How the table quotes the tool's output.
        pattern: A regular expression that finds the failure in that output.
        backends: The backends to which the row applies. An empty list means all.
    """

    message: str
    pattern: str
    backends: list[str] = []
    cause: str
    fix: Message


def load_known_failures() -> list[KnownFailure]:
    return [KnownFailure.parse(row, str(_TABLE_PATH)) for row in read_toml(_TABLE_PATH)["failure"]]


def find_known_failure(backend_name: str, lines: list[str]) -> KnownFailure | None:
    """Return the first row that applies to `backend_name` and matches the end of the output `lines`."""
    output = "\n".join(lines[-_SEARCHED_LINE_COUNT:])
    rows = (row for row in load_known_failures() if not row.backends or backend_name in row.backends)
    return next((row for row in rows if re.search(row.pattern, output)), None)


def summarize_output(lines: list[str]) -> str:
    """Return the last error line and the last line of `lines`, as one line of text."""
    # A CalledProcessError only repeats the command of the child process that printed the cause.
    if lines and "CalledProcessError" in lines[-1]:
        traceback_starts = [index for index, line in enumerate(lines) if line.startswith("Traceback")]
        lines = lines[: max(traceback_starts, default=len(lines))] or lines
    error_lines = [line for line in lines[-_SEARCHED_LINE_COUNT:] if _ERROR_LINE.match(line)]
    selected = dict.fromkeys([*error_lines[-1:], *lines[-1:]])
    summary = "; ".join(line[:_MAX_LINE_LENGTH].rstrip(".") for line in selected)
    # Backticks would make the tool's text a parameter reference.
    return replace_control_characters(summary).replace("`", "'")
