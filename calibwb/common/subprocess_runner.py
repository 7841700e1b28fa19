"""Run a function in a child process, so that a crash in native code gives an error that names the step."""

import gc
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

import calibwb
from calibwb.common import progress
from calibwb.common.errors import InputError

Result = TypeVar("Result")
_PROGRESS_INTERVAL_SECONDS = 0.05


class _ProgressUpdate(NamedTuple):
    step: str
    done: int
    total: int


class _Outcome(NamedTuple):
    """The child's last message: the function's result, or the exception that the parent raises."""

    result: Any = None
    error: Exception | None = None


def run_in_subprocess(function: Callable[[], Result], start_method: str = "spawn") -> Result:
    """Return the result of `function`, and forward its progress to this process's listener.

    The `start_method` "fork" has no start-up time, but is safe only in a process without threads.

    Raises:
        InputError: If `function` raises one, fails on a file or on memory, or the child is killed or crashes.
        RuntimeError: With the child's traceback, for any other exception.
    """
    context: Any = multiprocessing.get_context(start_method)
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_run_child, args=(function, receiver, sender))
    child.start()
    sender.close()
    step = "Starting"
    try:
        while isinstance(message := receiver.recv(), _ProgressUpdate):
            step = message.step
            progress.notify_listener(*message)
    except EOFError:
        child.join()
        message = _Outcome(error=_make_exit_error(step, child.exitcode))
    except BaseException:
        child.terminate()
        raise
    finally:
        child.join()
    if message.error is not None:
        raise message.error
    result: Result = message.result
    return result


def _make_exit_error(step: str, exit_code: int) -> InputError:
    if exit_code == -signal.SIGKILL:
        return InputError(f"The process was killed during '{step}', probably for lack of memory. Lower `memory`.")
    return InputError(
        f"A native library crashed during '{step}' (exit code {exit_code}). Earlier results are intact. "
        "Check that the model runs in ONNX Runtime by itself."
    )


def import_public_function(name: str) -> Callable[..., Any]:
    """Return the public function `name`, and exclude its modules from garbage collection for the rest of the process.

    Collections during the import of torch free nothing, and take a quarter of its time.
    """
    gc.disable()
    try:
        function: Callable[..., Any] = getattr(calibwb, name)
    finally:
        gc.freeze()
        gc.enable()
    return function


@dataclass
class _ProgressForwarder:
    """A listener that sends progress to the parent, at most once per interval within a step."""

    sender: Connection
    step: str = ""
    send_time: float = 0.0

    def __call__(self, step: str, done: int, total: int) -> None:
        if step == self.step and done != total and time.monotonic() - self.send_time <= _PROGRESS_INTERVAL_SECONDS:
            return
        self.step = step
        self.send_time = time.monotonic()
        try:
            self.sender.send(_ProgressUpdate(step, done, total))
        except BrokenPipeError:
            # The parent has exited, so cancel the function.
            raise KeyboardInterrupt from None


def _run_child(function: Callable[[], Any], receiver: Connection, sender: Connection) -> None:
    receiver.close()
    # Redirect stdout to stderr, so that prints of libraries and user code do not mix with the command's output.
    os.dup2(2, 1)
    # The parent handles SIGINT and sends SIGTERM, which raises KeyboardInterrupt here so that cleanup code runs.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    forwarder = _ProgressForwarder(sender)
    try:
        with progress.register_listener(forwarder):
            sender.send(_Outcome(result=function()))
    except (KeyboardInterrupt, BrokenPipeError):
        return
    except Exception as error:
        sender.send(_Outcome(error=_convert_exception(error, forwarder.step)))


def _convert_exception(error: Exception, step: str) -> Exception:
    """Return the picklable exception that the parent raises for `error`."""
    if isinstance(error, InputError):
        return InputError(str(error))
    if isinstance(error, MemoryError):
        return InputError(f"Out of memory during '{step}'. Lower `memory`, or use a smaller model or input.")
    if isinstance(error, OSError):
        path = error.filename or "a file"
        return InputError(f"Cannot use {path}: {error.strerror or error}. Check the path and its permissions.")
    return RuntimeError("".join(traceback.format_exception(error)))
