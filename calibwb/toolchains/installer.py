"""Install a recipe into its own environment, and find it again."""

import logging
import os
import platform
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import AcquireReturnProxy, FileLock, Timeout

from calibwb.common import progress
from calibwb.common.errors import InputError
from calibwb.toolchains.interpreters import find_interpreter
from calibwb.toolchains.process import Deadline, run_logged
from calibwb.toolchains.recipe import TELEMETRY_OFF, InstallRecipe
from calibwb.toolchains.troubleshooting import summarize_output

logger = logging.getLogger(__name__)

# Written last, so an environment without it is an interrupted installation.
_MARKER_NAME = "installed.json"
_RECIPE_FIELDS_INSTALLED = {"python_version", "packages", "packages_without_dependencies"}
_NETWORK_FAILURE = re.compile(r"connection broken by|Connection\w*Error|ProxyError|ReadTimeout|Download error")
_PIP_OPTIONS = ("--no-input", "--no-compile", "--retries=2", "--disable-pip-version-check")
_LOCK_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Toolchain:
    """A recipe's environment in the cache, whether or not it is installed."""

    recipe: InstallRecipe

    @property
    def directory(self) -> Path:
        return get_cache_directory() / self.recipe.name

    @property
    def python(self) -> Path:
        return self.directory / "bin" / "python"

    @property
    def log_path(self) -> Path:
        return get_cache_directory() / f"{self.recipe.name}.log"

    @property
    def is_installed(self) -> bool:
        """Whether an installation of this recipe's pins ran to its end, and its interpreter still exists."""
        marker = self.directory / _MARKER_NAME
        return marker.is_file() and self.python.exists() and marker.read_bytes() == _serialize_pins(self.recipe)

    def build_environment(self) -> dict[str, str]:
        """Return the environment variables for its processes: telemetry off, and none of the caller's packages."""
        inherited = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "PYTHONHOME")}
        search_path = os.pathsep.join([str(self.python.parent), os.environ.get("PATH", os.defpath)])
        return inherited | TELEMETRY_OFF | self.recipe.variables | {"PATH": search_path, "PYTHONNOUSERSITE": "1"}


def get_cache_directory() -> Path:
    """Return $CALIBWB_TOOLCHAINS, or calibwb/toolchains in the user's cache directory."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("CALIBWB_TOOLCHAINS") or user_cache / "calibwb" / "toolchains").absolute()


def install_recipe(recipe: InstallRecipe, deadline: Deadline) -> Toolchain:
    """Install `recipe` unless it is installed. A failure leaves only the log, and raises InputError."""
    toolchain = Toolchain(recipe)
    current_platform = f"{sys.platform}-{platform.machine()}"
    if current_platform not in recipe.platforms:
        raise InputError(
            f"The {recipe.name} toolchain is published for {', '.join(recipe.platforms)}, and this machine is "
            f"{current_platform}. Copy the study to a supported machine or container."
        )
    try:
        toolchain.directory.parent.mkdir(parents=True, exist_ok=True)
        with _acquire_lock(toolchain, deadline):
            if not toolchain.is_installed:
                _replace_environment(toolchain, deadline)
    except OSError as error:
        raise InputError(
            f"Cannot install into {toolchain.directory}: {error.strerror or error}. "
            f"Set CALIBWB_TOOLCHAINS to a writable directory with {recipe.size_gb} GB free."
        ) from error
    return toolchain


def _acquire_lock(toolchain: Toolchain, deadline: Deadline) -> AcquireReturnProxy:
    lock = FileLock(toolchain.log_path.with_suffix(".lock"))
    while True:
        with suppress(Timeout):
            return lock.acquire(timeout=_LOCK_POLL_SECONDS)
        if deadline.has_expired:
            raise InputError(
                f"Another command is still installing the {toolchain.recipe.name} toolchain after "
                f"{deadline.seconds:g} s. Run this one when it has finished."
            )
        progress.report_progress("Waiting for another installation")


def _serialize_pins(recipe: InstallRecipe) -> bytes:
    return recipe.model_dump_json(include=_RECIPE_FIELDS_INSTALLED).encode()


def _replace_environment(toolchain: Toolchain, deadline: Deadline) -> None:
    """Build in place, since an environment's scripts hold its absolute path."""
    recipe = toolchain.recipe
    pip_install = [str(toolchain.python), "-m", "pip", "install", *_PIP_OPTIONS]
    if recipe.constraints_path.exists():
        pip_install += ["--constraint", str(recipe.constraints_path)]
    create_command = _build_create_command(toolchain)
    marker = toolchain.directory / _MARKER_NAME
    marker.unlink(missing_ok=True)
    shutil.rmtree(toolchain.directory, ignore_errors=True)
    toolchain.log_path.write_bytes(b"")
    title = f"Installing {recipe.name} {recipe.version} ({recipe.size_gb} GB; licence: {recipe.licence})"
    logger.info("%s", title)
    progress.report_progress(title)
    try:
        _run_step(toolchain, f"Creating a Python {recipe.python_version} environment", create_command, deadline)
        _run_step(toolchain, "Installing packages", [*pip_install, *recipe.packages], deadline)
        if recipe.packages_without_dependencies:
            command = [*pip_install, "--no-deps", *recipe.packages_without_dependencies]
            _run_step(toolchain, "Installing the vendor's package", command, deadline)
        command = [str(toolchain.python), "-I", "-c", f"import {', '.join(recipe.modules)}"]
        _run_step(toolchain, "Importing the toolchain", command, deadline)
        marker.write_bytes(_serialize_pins(recipe))
    except BaseException:
        shutil.rmtree(toolchain.directory, ignore_errors=True)
        raise


def _build_create_command(toolchain: Toolchain) -> list[str]:
    version = toolchain.recipe.python_version
    if interpreter := find_interpreter(version):
        return [str(interpreter), "-I", "-m", "venv", str(toolchain.directory)]
    if manager := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None):
        options = ["--yes", "--prefix", str(toolchain.directory), "--override-channels", "--channel", "conda-forge"]
        return [manager, "create", *options, f"python={version}", "pip"]
    raise InputError(
        f"The {toolchain.recipe.name} toolchain needs Python {version} with the venv module, and neither PATH nor "
        f"pyenv has it. Install python{version}, or micromamba, which can download it."
    )


def _run_step(toolchain: Toolchain, title: str, command: Sequence[str], deadline: Deadline) -> None:
    result = run_logged(
        command,
        environment=toolchain.build_environment(),
        log_path=toolchain.log_path,
        deadline=deadline,
        on_poll=lambda: progress.report_progress(title),
    )
    if result.exit_code == 0:
        return
    if result.exit_code is None:
        cause = f"the step '{title}' timed out after {deadline.seconds:g} s. Check the network, or increase `timeout`"
    elif any(map(_NETWORK_FAILURE.search, result.lines)):
        cause = "the package index is unreachable. Check the network and the proxy and index settings of pip"
    else:
        cause = f"the step '{title}' {result.describe_exit()} ({summarize_output(result.lines)})"
    raise InputError(f"Cannot install the {toolchain.recipe.name} toolchain: {cause}. The log is {toolchain.log_path}.")
