"""Five forecasters through import, check, collect and analyze for ARIES."""

import sys
from pathlib import Path

from cases import CASES, DATA_DIRECTORY, ROOT, TIMESFM, WORK_DIRECTORY, Case, Results, Tables

import calibwb
from calibwb.common.findings import Finding

sys.path.append(str(ROOT / "tests"))


def get_op_or_code(finding: Finding) -> str:
    """Return the op that `finding` reports as unsupported, or else its code."""
    return finding.message.partition(" use ")[2].partition(",")[0] or finding.code


def measure_model(title: str, model: Path) -> dict[str, str]:
    study = WORK_DIRECTORY / "limit"
    result = calibwb.check(model, fix=WORK_DIRECTORY / "fixed.onnx", overwrite=True)
    manifest = calibwb.collect(model, DATA_DIRECTORY / TIMESFM.data, study, samples=64, holdout=64, overwrite=True)
    output = calibwb.analyze(study).outputs[0]
    return {
        "Model": title,
        "Fixed by `check --fix`": ", ".join(dict.fromkeys(finding.code for finding in result.resolved)) or "-",
        "Difference": f"{result.difference:.0e}",
        "Warnings left": ", ".join(map(get_op_or_code, result.findings)) or "-",
        "Sample": ", ".join(f"`{layout.sample_shape}`" for layout in manifest.inputs),
        "Plain / centred SQNR": f"{output.sqnr_db:.1f} / {output.centred_db:.1f} dB",
    }


def measure_case(_: Case) -> list[dict[str, str]]:
    from configured import import_from_config

    models = {case.title: case.prepare_files().model for case in (CASES["ttm"], CASES["chronos"], TIMESFM)}
    models |= {title: import_from_config(title.lower(), WORK_DIRECTORY / title) for title in ("TTM-R1", "PatchTST")}
    return [measure_model(title, model) for title, model in models.items()]


def build_tables(results: Results) -> Tables:
    return {"forecasters": [row for rows in results.values() for row in rows]}
