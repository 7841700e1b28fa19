"""Report the progress of long steps to the log and to a registered listener."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger(__name__)

ProgressListener = Callable[[str, int, int], None]

_listener: ContextVar[ProgressListener | None] = ContextVar("listener", default=None)
_current_step: ContextVar[str] = ContextVar("current_step", default="")


@contextmanager
def register_listener(listener: ProgressListener) -> Iterator[None]:
    """Call `listener(step, done, total)` as work advances. A total of 0 means unknown."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report_progress(step: str, done: int = 0, total: int = 0) -> None:
    """Report that `done` of `total` units of `step` are complete. The start of each step is logged."""
    if step != _current_step.get():
        _current_step.set(step)
        logger.info("%s", step)
    notify_listener(step, done, total)


def notify_listener(step: str, done: int, total: int) -> None:
    """Pass progress to the registered listener without logging it, as for a step that another process logged."""
    if listener := _listener.get():
        listener(step, done, total)
