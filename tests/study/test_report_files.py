"""The HTML report and the JUnit file spell parameter references as the CLI does, and keep user text unchanged."""

import html
import shutil
from xml.etree import ElementTree

from locations import STORED_DIRECTORY

import calibwb
from calibwb.approval.compilation import ToolchainEvidence
from calibwb.report.document import render_html, render_junit
from calibwb.study.storage import Study


def test_references_are_spelled_as_flags(tmp_path):
    study = shutil.copytree(STORED_DIRECTORY / "format-1-approved", tmp_path / "study")
    (study / "compiler" / "compile.py").unlink()
    calibwb.signoff(study)
    report = calibwb.decide(study, "rejected", "Ann", "See `notes`.")
    report = report.replace(gates=[report.gates[0].replace(note="Set `holdout=300`.")])
    page = html.unescape(render_html(report, Study(study).load_run(), ""))
    assert f"calibwb runs {study} --use tuned" in page
    assert "Set --holdout 300." in page
    assert "See `notes`." in page
    assert "Set --holdout 300." in ElementTree.fromstring(render_junit(report)).findtext("testcase/system-out")


def test_toolchain_evidence_is_not_presented_as_a_device(tmp_path):
    study = shutil.copytree(STORED_DIRECTORY / "format-1-approved", tmp_path / "study")
    toolchain = ToolchainEvidence(
        directory="toolchain/1",
        tool="vendor-toolkit",
        tool_version="2.3",
        simulator="the vendor's emulator",
        artifact="toolchain/1/artifact/model.bin",
        artifact_sha256="0123abcd",
        not_run=["No binary was linked."],
    )
    report = calibwb.signoff(study).replace(evidence="toolchain", toolchain=toolchain)
    page = html.unescape(render_html(report, Study(study).load_run(), ""))
    expected = ["not from a device", "emulator (vendor-toolkit 2.3)", "model.bin (SHA-256 0123abcd)", "No binary was"]
    assert [text for text in expected if text not in page] == []
    assert "<strong>simulated</strong>" not in page
