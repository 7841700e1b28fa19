"""The exception for invalid input, and functions that build its messages."""

import difflib
import logging
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

logger = logging.getLogger(__name__)

# Raised from calibwb's own code, these types indicate a bug, or input that it failed to validate.
_PROGRAMMING_ERRORS = (TypeError, LookupError, AttributeError, NameError, ArithmeticError, AssertionError)
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_MAX_LISTED_NAMES = 12
_MAX_SUMMARY_LENGTH = 300


class InputError(Exception):
    """A problem the user can fix. The message says what is wrong, where, and what to do."""


def make_unknown_name_error(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Return the error for a `name` that is not in `known`. It lists `known`, or only the closest matches."""
    choices = list(known)
    matches = difflib.get_close_matches(name, choices, n=3, cutoff=0.4)
    if len(choices) > _MAX_LISTED_NAMES and matches:
        return InputError(f"No {kind} is called '{name}'. The nearest names are: {', '.join(matches)}.")
    listed = ", ".join(choices[:_MAX_LISTED_NAMES]) + (", ..." if len(choices) > _MAX_LISTED_NAMES else "")
    return InputError(f"No {kind} is called '{name}'. Choose from: {listed or '(there are none)'}.")


def summarize_exception(error: BaseException) -> str:
    """Return the truncated first line of `error`, or its type name if it has no message."""
    lines = str(error).strip().splitlines()
    return lines[0][:_MAX_SUMMARY_LENGTH].rstrip(".") if lines else type(error).__name__


@contextmanager
def wrap_as_input_error(context: str, advice: str) -> Iterator[None]:
    """Report a failure of a library on the user's file or code as bad input.

    Parsers and runtimes raise many unrelated types, so this wraps their calls and nothing else. The traceback is
    logged at DEBUG level, and a programming error raised by calibwb's own code also at WARNING level.
    """
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        _log_exception(context, error)
        raise InputError(f"{context}: {summarize_exception(error)}. {advice}") from error


def _log_exception(context: str, error: Exception) -> None:
    frame, line_number = list(traceback.walk_tb(error.__traceback__))[-1]
    path = Path(frame.f_code.co_filename)
    if isinstance(error, _PROGRAMMING_ERRORS) and path.is_relative_to(_PACKAGE_DIRECTORY):
        logger.warning("%r at %s:%d in calibwb is reported as an input error", error, path.name, line_number)
    logger.debug("%s", context, exc_info=error)
