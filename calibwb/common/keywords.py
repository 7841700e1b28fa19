"""Report an unknown keyword argument of a public function as an InputError."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from calibwb.common.errors import InputError, make_unknown_name_error

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def reject_unknown_keywords(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate `function` so that an unknown keyword raises InputError with the nearest names, and not TypeError."""
    names = inspect.signature(function).parameters

    @functools.wraps(function)
    def call_checked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if unknown := [name for name in kwargs if name not in names]:
            raise InputError(f"The settings: {make_unknown_name_error('key', unknown[0], names)}")
        return function(*args, **kwargs)

    return call_checked
