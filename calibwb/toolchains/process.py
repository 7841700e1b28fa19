"""Run an external program with a log, progress and a timeout, and end every process that it started."""

import logging
import math
import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from calibwb.common.errors import InputError

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_TAIL_BYTES = 2**15
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}
_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# Kills its own process group when its standard input closes, which also happens if calibwb is killed.
_WATCHDOG_COMMAND = ("/bin/sh", "-c", "read line; kill -s KILL 0")


@dataclass(frozen=True)
class Deadline:
    """A timeout of `seconds` that several steps share. It starts when the object is created."""

    seconds: float
    start_time: float = field(default_factory=time.monotonic)

    @classmethod
    def parse(cls, timeout: float | str) -> "Deadline":
        """Return the deadline for `timeout`: a number of seconds or a duration such as '90s', '10m' or '2h'."""
        text = str(timeout).strip()
        number = text.rstrip("smh")
        with suppress(ValueError, KeyError):
            seconds = float(number) * _UNIT_SECONDS[text.removeprefix(number)]
            if 0 < seconds < math.inf:
                return cls(seconds)
        raise InputError(f"`timeout` is {timeout!r}; expected a positive number of seconds, or 90s, 10m or 2h.")

    @property
    def has_expired(self) -> bool:
        return time.monotonic() - self.start_time > self.seconds


@dataclass(frozen=True)
class ProcessResult:
    """`exit_code` is None after a timeout, and negative after a signal. `lines` are the last non-empty ones printed."""

    exit_code: int | None
    lines: list[str]

    def describe_exit(self) -> str:
        """Return how the process ended, as a predicate such as 'failed with exit code 1'."""
        if self.exit_code is None:
            return "timed out"
        # A shell script reports its child's signal N as the exit code 128 + N.
        for number in (-self.exit_code, self.exit_code - 128):
            if number in list(signal.Signals):
                name = signal.Signals(number).name
                if name == "SIGKILL":
                    return "was killed by SIGKILL, as happens when memory runs out"
                return f"crashed with signal {name}"
        return f"failed with exit code {self.exit_code}"


def run_logged(
    command: Sequence[str | Path],
    *,
    environment: Mapping[str, str],
    log_path: Path,
    deadline: Deadline,
    on_poll: Callable[[], None],
    working_directory: Path | None = None,
) -> ProcessResult:
    """Run `command` with its output appended to `log_path`, and call `on_poll` several times a second."""
    command_line = shlex.join(map(str, command))
    logger.info("Running %s", command_line)
    with log_path.open("a+b", buffering=0) as log:
        log.write(os.fsencode(f"$ {command_line}\n"))
        start_offset = log.tell()
        with _create_process_group() as process_group:
            try:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd=working_directory,
                    env={**environment, "PYTHONUNBUFFERED": "1"},
                    process_group=process_group,
                )
            except OSError as error:
                raise InputError(f"Cannot start {command[0]}: {error.strerror}. Check that program.") from error
            exit_code = _wait_for_exit(process, deadline, on_poll)
        log.seek(max(start_offset, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
        output = _ANSI_ESCAPE.sub("", log.read().decode(errors="replace"))
    return ProcessResult(exit_code, [line.strip() for line in output.splitlines() if line.strip()])


@contextmanager
def _create_process_group() -> Iterator[int | None]:
    """Yield the id of a process group whose members are killed on exit, or None on a system without groups."""
    if os.name != "posix":
        yield None
        return
    with subprocess.Popen(_WATCHDOG_COMMAND, stdin=subprocess.PIPE, process_group=0) as watchdog:
        try:
            yield watchdog.pid
        finally:
            os.killpg(watchdog.pid, signal.SIGKILL)


def _wait_for_exit(process: subprocess.Popen[bytes], deadline: Deadline, on_poll: Callable[[], None]) -> int | None:
    try:
        while not deadline.has_expired:
            on_poll()
            with suppress(subprocess.TimeoutExpired):
                return process.wait(_POLL_SECONDS)
        return None
    finally:
        process.kill()
        process.wait()
