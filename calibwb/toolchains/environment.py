"""Choose the Python interpreter and the environment variables with which a backend's tools run."""

import logging
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from calibwb.common.errors import InputError
from calibwb.toolchains.driver import ToolDriver
from calibwb.toolchains.installer import Toolchain
from calibwb.toolchains.recipe import TELEMETRY_OFF, load_recipe

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ToolEnvironment:
    """An interpreter, and the environment variables of its processes."""

    python: Path
    variables: dict[str, str]

    def has_program(self, name: str) -> bool:
        return shutil.which(name, path=self.variables["PATH"]) is not None


def select_environment(driver: ToolDriver, python: str | Path | None) -> ToolEnvironment:
    """Return the environment of `python` if it is given, or else calibwb's own or the installed toolchain's."""
    if python is not None:
        return _inherit_environment(_find_executable(python))
    if driver.uses_own_python:
        return _inherit_environment(Path(sys.executable))
    if not driver.recipe:
        raise InputError(
            f"calibwb cannot install the toolchain {driver.tool}. Install it as its vendor describes, and pass "
            "that environment's interpreter as `python=PATH`."
        )
    toolchain = Toolchain(load_recipe(driver.recipe))
    if not toolchain.is_installed:
        raise InputError(
            f"The {driver.recipe} toolchain is not installed. Run `install_toolchain({driver.recipe!r})`, or pass "
            f"the interpreter of an environment that has {driver.tool} as `python=PATH`."
        )
    logger.info("Using the toolchain in %s", toolchain.directory)
    return ToolEnvironment(toolchain.python, toolchain.build_environment())


def _find_executable(python: str | Path) -> Path:
    """`python` is a path, a name on PATH or an environment's directory. A resolved link would leave its venv."""
    path = Path(python).expanduser()
    executable = shutil.which(path / "bin" / "python" if path.is_dir() else os.fspath(python)) or shutil.which(path)
    if executable is None:
        raise InputError(f"`python={str(python)!r}` is not an executable file. Give the path of a Python interpreter.")
    return Path(executable).absolute()


def _inherit_environment(python: Path) -> ToolEnvironment:
    """PYTHONPATH is kept, because the setup scripts of vendors' SDKs add their packages to it."""
    search_path = os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])
    return ToolEnvironment(python, {**os.environ, **TELEMETRY_OFF, "PATH": search_path})
