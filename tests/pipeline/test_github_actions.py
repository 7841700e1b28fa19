"""The example workflow is valid, and its own scripts work in a fresh and in a cached checkout."""

import os
import shutil
import subprocess
import sys

import pytest
import yaml
from locations import ROOT
from pipeline_builders import generate_series, save_forecaster

EXAMPLE = ROOT / "examples" / "github_actions"
WORKFLOW = EXAMPLE / "quantization.yml"


def run_job(checkout):
    """Run the scripts after the installation as the runner does. Return the exit code and the job's summary."""
    launcher = checkout / "bin" / "calibwb"
    launcher.parent.mkdir(exist_ok=True)
    launcher.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m calibwb "$@"\n')
    launcher.chmod(0o755)
    summary = checkout / "step-summary.md"
    summary.write_text("")
    environment = os.environ | {
        "PATH": f"{launcher.parent}{os.pathsep}{os.environ['PATH']}",
        "GITHUB_STEP_SUMMARY": str(summary),
        "GITHUB_OUTPUT": str(checkout / "output.txt"),
    }
    steps = yaml.safe_load(WORKFLOW.read_text())["jobs"]["signoff"]["steps"]
    scripts = [step["run"] for step in steps if "run" in step and step["name"] != "Install"]
    processes = [subprocess.run(["bash", "-ec", text], cwd=checkout, env=environment, check=False) for text in scripts]
    return max(process.returncode for process in processes), summary.read_text()


def test_job_publishes_each_verdict_and_never_an_earlier_one(tmp_path):
    config = shutil.copy(EXAMPLE / "calibwb.toml", tmp_path / "calibwb.toml")
    save_forecaster(tmp_path, context=48, horizon=8)
    (tmp_path / "data").mkdir()
    generate_series(0, 4000).to_csv(tmp_path / "data" / "synthetic.csv", index=False)
    exit_code, summary = run_job(tmp_path)
    assert (exit_code, summary.splitlines()[0], "Baseline" in summary) == (0, "## calibwb: PASS", False)
    config.write_text(config.read_text() + "min_centred_db = 90.0\n")
    exit_code, summary = run_job(tmp_path)
    assert (exit_code, summary.splitlines()[0], "verdict pass" in summary) == (1, "## calibwb: FAIL", True)
    config.write_text(config.read_text() + "not TOML\n")
    assert run_job(tmp_path) == (2, "")


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_workflow_passes_actionlint():
    subprocess.run(["actionlint", WORKFLOW], check=True)
