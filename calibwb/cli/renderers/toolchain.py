"""Terminal text for toolchains and compilations. Result types are imported for annotations only."""

import shlex
from typing import TYPE_CHECKING

from calibwb.cli.console import MAX_TABLE_ROWS, ConsoleWriter
from calibwb.report import formatting
from calibwb.report.formatting import format_decibels

if TYPE_CHECKING:
    from calibwb.approval.compilation import CompileResult
    from calibwb.workflows.toolchain import ToolchainList, ToolchainStatus


def write_installation(console: ConsoleWriter, status: "ToolchainStatus", _: str) -> None:
    console.write_heading(f"{status.title} {status.version} is installed")
    console.write_line(f"Licence: {status.licence}", indent=2)
    console.write_line(f"Python: {status.python}", indent=2)


def write_toolchains(console: ConsoleWriter, result: "ToolchainList", _: str) -> None:
    console.write_table(
        {
            "Target": status.target,
            "Toolchain": f"{status.title} {status.version}",
            "Size": f"{status.size_gb:g} GB",
            "Installed": "yes" if status.installed else "no",
            "Licence": status.licence,
        }
        for status in result.toolchains
    )


def write_compilation(console: ConsoleWriter, result: "CompileResult", study: str) -> None:
    console.write_heading(f"Run '{result.run}', with {result.tool} {result.tool_version}")
    if result.artifact:
        console.write_line(f"Artifact: {result.artifact} (SHA-256 {result.artifact_sha256})", indent=2)
    console.write_line(f"Log: {result.log}", indent=2)
    styles = {True: "green", False: "red", None: ""}
    console.write_heading(result.explanation, styles[result.agrees])
    if result.device:
        console.write_line(f"On {result.samples} held-out samples. A simulator is not a chip.")
        console.write_table(formatting.format_prediction_rows(result.simulation, result.device, result.simulator))
        _write_layers(console, result)
    console.write_findings(result.findings)
    if result.device and all(finding.code != "toolchain-unquantized" for finding in result.findings):
        console.write_heading("Next")
        console.write_command(f"calibwb signoff {shlex.quote(study)} --evidence toolchain")


def _write_layers(console: ConsoleWriter, result: "CompileResult") -> None:
    layers = sorted(result.layers, key=lambda layer: -abs(layer.device_db - layer.simulated_db))
    if not layers:
        return
    console.write_table(
        {
            "Layer, largest difference first": layer.name,
            "Simulation": format_decibels(layer.simulated_db),
            result.simulator: format_decibels(layer.device_db),
        }
        for layer in layers[:MAX_TABLE_ROWS]
    )
    console.write_line(
        "Plain SQNR on the first two held-out samples only, so it differs from the output's above.", "dim"
    )
    if len(layers) > MAX_TABLE_ROWS:
        console.write_line(f"Of {len(layers)} dumped layers; --json has all, in the model's order.", "dim")
