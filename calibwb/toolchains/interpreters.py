"""Find a Python interpreter of the version that a toolchain's wheels need."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

_TIMEOUT_SECONDS = 30
_VERSION_SCRIPT = "import ensurepip, sys; print('%d.%d' % sys.version_info[:2])"


def find_interpreter(version: str) -> Path | None:
    """Return a Python `version` (such as "3.11") that can create environments: this one, or one of PATH or pyenv."""
    pyenv_root = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    candidates = [
        sys.executable,
        shutil.which(f"python{version}"),
        *sorted(pyenv_root.glob(f"versions/{version}.*/bin/python"), reverse=True),
    ]
    return next((Path(path) for path in candidates if path and _query_version(Path(path)) == version), None)


def _query_version(python: Path) -> str:
    """Return the interpreter's version, or '' if it does not run, as pyenv's shim of an inactive version does not."""
    command = [str(python), "-I", "-c", _VERSION_SCRIPT]
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout.strip()
