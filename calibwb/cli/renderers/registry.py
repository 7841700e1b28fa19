"""The renderer and exit code of each public function, by that function's name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from calibwb.cli.console import ConsoleWriter
from calibwb.cli.renderers import approval, model, pipeline, study, toolchain


@dataclass(frozen=True)
class Renderer:
    """`write_result` takes the console, the function's result and the study's path."""

    write_result: Callable[[ConsoleWriter, Any, str], None]
    get_exit_code: Callable[[Any], int] = lambda _: 0


def _get_findings_exit_code(result: Any) -> int:
    return int(any(finding.severity == "error" for finding in result.findings))


def _get_verdict_exit_code(result: Any) -> int:
    return {"pass": 0, "fail": 1, "inconclusive": 3}[result.verdict]


RENDERERS = {
    "analyze": Renderer(study.write_run),
    "audit": Renderer(model.write_audit, _get_findings_exit_code),
    "capture_study": Renderer(study.write_capture),
    "check": Renderer(model.write_check, _get_findings_exit_code),
    "collect": Renderer(model.write_manifest),
    "compare": Renderer(approval.write_comparison, lambda result: int(not (result.agrees or result.withdrawal))),
    "compile": Renderer(toolchain.write_compilation, lambda result: int(result.agrees is False)),
    "decide": Renderer(approval.write_report, _get_verdict_exit_code),
    "demo": Renderer(study.write_demo),
    "evaluate": Renderer(pipeline.write_evaluation, _get_verdict_exit_code),
    "export": Renderer(study.write_export),
    "import_model": Renderer(model.write_import),
    "install_toolchain": Renderer(toolchain.write_installation),
    "list_toolchains": Renderer(toolchain.write_toolchains),
    "run": Renderer(pipeline.write_pipeline, _get_verdict_exit_code),
    "runs": Renderer(study.write_runs),
    "signoff": Renderer(approval.write_report, _get_verdict_exit_code),
    "sweep": Renderer(pipeline.write_sweep),
    "targets": Renderer(model.write_targets),
    "tune": Renderer(study.write_run),
    "verify": Renderer(approval.write_verification, lambda result: int(not result.intact)),
}
