"""A quantization-calibration workbench for INT8 NPUs.

Each command is one function here. A function's module loads on first use, so importing calibwb is fast.
"""

import importlib
import logging
import os
from typing import TYPE_CHECKING, Any

# These libraries send telemetry unless it is disabled before they load, and users' models are confidential.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")

# The hub's HTTP client passes this timeout to poll(), which raises OverflowError above 2**31 milliseconds.
_MAX_HUB_TIMEOUT_SECONDS = 2_000_000
_hub_timeout = os.environ.get("HF_HUB_ETAG_TIMEOUT", "")
if _hub_timeout.isdecimal() and int(_hub_timeout) > _MAX_HUB_TIMEOUT_SECONDS:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(_MAX_HUB_TIMEOUT_SECONDS)

__version__ = "0.1.0"

logging.getLogger(__name__).addHandler(logging.NullHandler())

if TYPE_CHECKING:
    from calibwb.common.errors import InputError as InputError
    from calibwb.workflows.analyze import analyze as analyze
    from calibwb.workflows.audit import audit as audit
    from calibwb.workflows.capture import capture as capture
    from calibwb.workflows.capture import capture_study as capture_study
    from calibwb.workflows.check import check as check
    from calibwb.workflows.collect import collect as collect
    from calibwb.workflows.compare import compare as compare
    from calibwb.workflows.compile import compile as compile
    from calibwb.workflows.demo import demo as demo
    from calibwb.workflows.evaluate import evaluate as evaluate
    from calibwb.workflows.export import export as export
    from calibwb.workflows.import_model import import_model as import_model
    from calibwb.workflows.run import run as run
    from calibwb.workflows.runs import runs as runs
    from calibwb.workflows.signoff import decide as decide
    from calibwb.workflows.signoff import signoff as signoff
    from calibwb.workflows.signoff import verify as verify
    from calibwb.workflows.sweep import sweep as sweep
    from calibwb.workflows.targets import targets as targets
    from calibwb.workflows.toolchain import install_toolchain as install_toolchain
    from calibwb.workflows.toolchain import list_toolchains as list_toolchains
    from calibwb.workflows.tune import tune as tune

# The module of each public name.
_MODULES = {
    "InputError": "common.errors",
    "analyze": "workflows.analyze",
    "audit": "workflows.audit",
    "capture": "workflows.capture",
    "capture_study": "workflows.capture",
    "check": "workflows.check",
    "collect": "workflows.collect",
    "compare": "workflows.compare",
    "compile": "workflows.compile",
    "decide": "workflows.signoff",
    "demo": "workflows.demo",
    "evaluate": "workflows.evaluate",
    "export": "workflows.export",
    "import_model": "workflows.import_model",
    "install_toolchain": "workflows.toolchain",
    "list_toolchains": "workflows.toolchain",
    "run": "workflows.run",
    "runs": "workflows.runs",
    "signoff": "workflows.signoff",
    "sweep": "workflows.sweep",
    "targets": "workflows.targets",
    "tune": "workflows.tune",
    "verify": "workflows.signoff",
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'calibwb' has no attribute '{name}'")
    return getattr(importlib.import_module(f"calibwb.{_MODULES[name]}"), name)
