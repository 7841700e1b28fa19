"""Terminal text for the commands that lead up to a study. Result types are imported for annotations only."""

import shlex
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from calibwb.cli.console import MAX_TABLE_ROWS, ConsoleWriter
from calibwb.common.formatting import format_name_list, format_shape
from calibwb.study.paths import StudyPaths

if TYPE_CHECKING:
    from calibwb.profiles.schema import TargetProfile
    from calibwb.study.schema import InputLayout, StudyManifest
    from calibwb.workflows.audit import AuditResult
    from calibwb.workflows.check import CheckResult
    from calibwb.workflows.import_model import ImportResult
    from calibwb.workflows.targets import TargetList


def write_manifest(console: ConsoleWriter, manifest: "StudyManifest", study: str) -> None:
    # Imported here, since the backends load libraries that the other commands do not need.
    from calibwb.backends.registry import get_backend

    paths = StudyPaths(Path(study))
    ending = ", not the original." if manifest.host or manifest.fixes else "."
    console.write_heading(f"Compile {paths.compiler / 'model.onnx'}{ending}")
    if manifest.host:
        host_models = " and ".join(f"{stage}.onnx" for stage in manifest.host)
        console.write_line(f"{host_models} in {paths.host} run on the host, in float; infer.py there shows how.")
    console.write_list(manifest.fixes)
    for layout in manifest.inputs:
        _write_layout(console, layout)
    if hint := get_backend(manifest.profile).layout_hint:
        console.write_line(hint, indent=2)
    chip = f", chip {manifest.profile.chip}" if manifest.profile.chip else ""
    console.write_heading(
        f"{manifest.samples} calibration and {manifest.holdout} held-out samples for {manifest.profile.title}{chip}"
    )
    for key, value in {"task": manifest.task.kind, **manifest.preprocessing}.items():
        console.write_line(f"{key}: {value}", indent=2)
    console.write_findings(manifest.findings)
    console.write_heading("Next")
    console.write_command(f"calibwb analyze {shlex.quote(study)}")
    console.write_command(f"python {shlex.quote(str(paths.compiler / 'compile.py'))}   # where the vendor's tools are")


def _write_layout(console: ConsoleWriter, layout: "InputLayout") -> None:
    order = ", reordered" if layout.permuted else ""
    console.write_heading(
        f"{layout.name}: {format_shape(layout.model_shape)} in the model, "
        f"{layout.dtype} {format_shape(layout.sample_shape)} as saved{order}"
    )
    for line in layout.derivation:
        console.write_line(line, indent=2)
    if layout.alternatives:
        alternatives = ", ".join(map(format_shape, layout.alternatives))
        console.write_line(
            f"This is derived, not confirmed by the compiler. Also plausible: {alternatives}; choose with --layout.",
            indent=2,
        )


def write_check(console: ConsoleWriter, result: "CheckResult", _: str) -> None:
    if result.fixed:
        console.write_heading(
            f"Wrote {result.fixed}, which differs from the original by {result.difference:.1e} of its largest output"
        )
        console.write_list(result.fixes)
    counts = Counter(finding.severity for finding in result.findings)
    console.write_heading(
        f"For {result.target}: {counts['error']} error(s), {counts['warning']} warning(s). No vendor compiler was run.",
        "red" if counts["error"] else "green",
    )
    console.write_findings(result.findings)
    if result.cuts:
        console.write_heading(f"The graph would fall back to the CPU {len(result.cuts)} time(s)")
        console.write_table(
            {
                "After": segment.after or "the input",
                "On the CPU": format_name_list(segment.ops),
                "Before": segment.before or "the output",
            }
            for segment in result.cuts[:MAX_TABLE_ROWS]
        )
    if result.ops:
        _write_op_costs(console, result)


def _write_op_costs(console: ConsoleWriter, result: "CheckResult") -> None:
    console.write_heading(
        f"{result.flops:,} FLOPs (a multiply-add is two) and {result.parameters:,} parameters in {len(result.ops)} ops"
    )
    console.write_table(
        {
            "Costliest ops": cost.layer,
            "Op": cost.op,
            "FLOPs": f"{cost.flops:,}",
            "Parameters": f"{cost.parameters:,}",
            "INT8 bytes": f"{cost.bytes:,}",
        }
        for cost in sorted(result.ops, key=lambda cost: (-cost.flops, -cost.bytes))[:MAX_TABLE_ROWS]
    )
    console.write_line("--json has every op. These are operation counts, not the chip's latency.", "dim")


def write_import(console: ConsoleWriter, result: "ImportResult", _: str) -> None:
    console.write_heading(f"Wrote {result.path} at opset {result.opset}")
    for direction, shapes in (("input", result.inputs), ("output", result.outputs)):
        for name, shape in shapes.items():
            console.write_line(f"{direction} {name}: {format_shape(shape)}", indent=2)
    console.write_line(
        f"On {result.cases} inputs it differs from PyTorch by at most {result.parity:.1e} of the largest output."
    )
    console.write_findings(result.findings)


def write_audit(console: ConsoleWriter, result: "AuditResult", _: str) -> None:
    shapes = ", ".join(f"{name} {format_shape(shape)}" for name, shape in result.sample_shapes.items())
    finding_count = len(result.findings) or "no"
    console.write_heading(f"{result.samples} samples checked against {shapes}: {finding_count} finding(s)")
    console.write_findings(result.findings)


def write_targets(console: ConsoleWriter, result: "TargetList", _: str) -> None:
    if len(result.targets) == 1 and not result.targets[0].no_route:
        _write_profile(console, result.targets[0])
        return
    console.write_table(map(_summarize_profile, result.targets))
    for profile in result.targets:
        if profile.no_route:
            console.write_heading(profile.name)
            console.write_line(profile.no_route)


def _write_profile(console: ConsoleWriter, profile: "TargetProfile") -> None:
    console.write_heading(profile.title)
    rules = profile.model_dump(exclude={"name", "title", "basis", "compiler", "no_route"})
    console.write_table(
        {
            "Rule": rule,
            "Value": " ".join(map(str, value)) if isinstance(value, list) else value,
            "Basis": profile.get_basis(rule),
        }
        for rule, value in rules.items()
        if value not in ([], {}, None, "")
    )


def _summarize_profile(profile: "TargetProfile") -> dict[str, str]:
    activation_symmetry = "symmetric" if profile.symmetric_activations else "asymmetric"
    weight_symmetry = "symmetric" if profile.symmetric_weights else "asymmetric"
    weight_granularity = "per channel" if profile.per_channel_weights else "per tensor"
    scheme = {
        "Activations": f"{profile.activation_type}, {activation_symmetry}",
        "Weights": f"{weight_granularity}, {weight_symmetry}",
        "16-bit type": profile.wide_type or "-",
        "Imports ranges": "yes" if "ranges" in profile.takes else "no",
    }
    return {"Target": profile.name, "Compiler": profile.title} | (
        dict.fromkeys(scheme, "-") if profile.no_route else scheme
    )
