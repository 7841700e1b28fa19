"""Load user-defined functions and optional dependencies."""

import importlib
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from calibwb.common.errors import InputError, summarize_exception, wrap_as_input_error

_INSTALL_COMMANDS = {
    "transformers": 'pip install ".[hub]" in the calibwb directory, or pip install transformers',
    "distributed": 'pip install ".[cluster]" in the calibwb directory, or pip install "dask[distributed]"',
    "tsfm_public": "pip install --no-deps granite-tsfm && pip install transformers deprecated einops scikit-learn",
    "chronos": "pip install --no-deps chronos-forecasting && pip install transformers einops scikit-learn",
}


def import_optional_dependency(module: str) -> ModuleType:
    """Import `module`, or raise an InputError that gives its install command."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        command = _INSTALL_COMMANDS.get(package, f"pip install {package}")
        raise InputError(f"This needs {package} ({summarize_exception(error)}). Run: {command}") from error


def load_user_function(spec: str) -> Callable[..., Any]:
    """Return the function that `spec` names in the form file.py:function."""
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py"):
        raise InputError(f"'{spec}' does not name a function. Write it as file.py:function.")
    # As `python file.py` would, so that the file can import sibling modules.
    sys.path.append(str(Path(file).absolute().parent))
    with wrap_as_input_error(f"Cannot run {file}", "Check that it runs by itself."):
        function: Callable[..., Any] | None = runpy.run_path(file).get(name)
    if not callable(function):
        raise InputError(f"{file} defines no function '{name}'. Write it as file.py:function.")
    return function
