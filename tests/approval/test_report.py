"""What a report states and covers, which device comparisons count, and the reports of release 0.1.0."""

import json
import py_compile
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from builders import ModelBuilder, collect_study, compute_outputs, generate_normal_samples, get_finding_codes
from locations import STORED_DIRECTORY

import calibwb
from calibwb.approval.hashes import hash_policy
from calibwb.approval.policy import SignoffPolicy
from calibwb.report import document
from calibwb.study.storage import Study

SAMPLE_COUNT = 128


def create_dense_study(directory, name="y"):
    net = ModelBuilder()
    model = net.save(directory, net.dense(net.input((1, 4, 16)), 16, 8, name=name))
    samples = np.sin(99 * generate_normal_samples(1, 4, 16, count=32 + SAMPLE_COUNT))
    # The held-out samples stay inside the calibrated ranges, which keeps the intervals narrow.
    study = collect_study(model, samples[:32], eval_arrays=0.5 * samples[32:], task="none")
    calibwb.analyze(study)
    return study


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    study = create_dense_study(tmp_path_factory.mktemp("template"))
    samples = list(Study(study).holdout)
    quantized = Path(calibwb.export(study, study.parent / "int8.onnx").path)
    np.save(study.parent / "int8.npy", compute_outputs(quantized, samples)["y"])
    np.save(study.parent / "fp32.npy", compute_outputs(study.parent / "model.onnx", samples)["y"])
    np.save(study.parent / "noise.npy", generate_normal_samples(1, 4, 8, count=SAMPLE_COUNT))
    calibwb.analyze(study, name="other", method="percentile", percentile=99.5)
    return study.parent


@pytest.fixture
def study(template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "copy"))
    return Path("study")


def test_failed_comparison_counts_until_replaced(study):
    Path("policy.toml").write_text("allow_errors = true")
    assert not calibwb.compare(study, "noise.npy").agrees
    calibwb.compare(study, "int8.npy", run="other")
    calibwb.analyze(study, name="renamed", overrides=["y=8"])
    calibwb.runs(study, use="renamed")
    assert calibwb.signoff(study, policy="policy.toml").verdict == "fail"
    assert calibwb.compare(study, "int8.npy").agrees
    assert [calibwb.signoff(study, evidence=source).verdict for source in ("simulated", "device")] == ["pass"] * 2


def test_allow_errors_does_not_waive_a_changed_compiler_directory(study):
    Path("policy.toml").write_text("allow_errors = true")
    (study / "compiler" / "model.onnx").unlink()
    gates = calibwb.signoff(study, policy="policy.toml").gates
    assert [gate.note for gate in gates if gate.verdict == "fail"] == ["compiler-changed"]


def test_withdrawal_is_shown_and_leaves_no_device_evidence(study):
    calibwb.signoff(study)
    calibwb.decide(study, "approved", "Reviewer 1")
    calibwb.compare(study, "noise.npy")
    assert calibwb.verify(study).decisions[0].stale == ["failed comparison"]
    with pytest.raises(calibwb.InputError, match="reason"):
        calibwb.compare(study, withdraw=" ")
    calibwb.compare(study, withdraw="Wrong board")
    assert calibwb.signoff(study).verdict == "pass"
    assert "Wrong board" in (study / "review" / "report.html").read_text()
    with pytest.raises(calibwb.InputError, match="no device outputs"):
        calibwb.signoff(study, evidence="device")


def test_device_outputs_of_another_model_are_no_evidence(study):
    calibwb.compare(study, "int8.npy")
    calibwb.runs(study, use="other")
    with pytest.raises(calibwb.InputError, match="no device outputs"):
        calibwb.signoff(study, evidence="device")


def test_device_outputs_below_the_policy_fail_a_simulated_signoff(study):
    expected = np.load("fp32.npy")
    quantized = np.load("int8.npy")
    np.save("worse.npy", expected + 1.35 * (quantized - expected))
    comparison = calibwb.compare(study, "worse.npy")
    Path("policy.toml").write_text(f"min_centred_db = {comparison.device.outputs[0].centred_db + 1.3}")
    gates = calibwb.signoff(study, policy="policy.toml").gates
    assert comparison.agrees
    assert [gate.name for gate in gates if gate.verdict != "pass"] == ["Failed device comparisons"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_fp32_outputs_do_not_replace_a_failed_comparison(study, dtype):
    calibwb.compare(study, "noise.npy")
    np.save("float.npy", np.load("fp32.npy").astype(dtype))
    with pytest.raises(calibwb.InputError, match="no evidence"):
        calibwb.compare(study, "float.npy")
    assert calibwb.signoff(study).verdict == "fail"


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300, 3e38])
@pytest.mark.parametrize("rows", [slice(None), slice(100, 101)])
def test_non_finite_device_outputs_fail(study, value, rows):
    outputs = np.load("int8.npy").astype(np.float64)
    outputs[rows, 0, 0, 0] = value
    np.save("bad.npy", outputs)
    assert not calibwb.compare(study, "bad.npy").agrees


def test_malformed_device_outputs_are_refused(study):
    outputs = np.load("int8.npy")
    ids = np.array([entry.id for entry in Study(study).holdout.entries])
    archives = [
        {"y": outputs, "ids": invalid_ids}
        for invalid_ids in ("a", ids[:5], ids[:, None], np.arange(len(ids)), ids[::-1][:1])
    ]
    archives += [{}, {"ids": ids}, {"y": np.float32(1)}, {"y": np.zeros(0)}]
    archives += [{"y": np.zeros(outputs.shape, dtype)} for dtype in ("U2", "c8", "M8[s]", "f4,f4", object)]
    for arrays in archives:
        np.savez("bad.npz", **arrays)
        with pytest.raises(calibwb.InputError):
            calibwb.compare(study, "bad.npz", scale=1.0)
    outputs.tofile("outputs.raw")
    options = [{"dtype": dtype} for dtype in ("U1", "S4", "V4", "object", "complex64", "nonsense", "(2,)f4")]
    options += [{"scale": scale} for scale in (0, np.nan, [], [1, 2])] + [{"zero_point": []}]
    for option in options:
        with pytest.raises(calibwb.InputError):
            calibwb.compare(study, "outputs.raw", **option)
    assert not (study / "device").exists()
    np.savez("good.npz", y=outputs[::-1], ids=ids[::-1].astype("S"))
    assert calibwb.compare(study, "good.npz").agrees


def test_report_states_source_scheme_and_inferred_rules(tmp_path):
    net = ModelBuilder()
    model = net.save(tmp_path, net.dense(net.Relu(net.dense(net.input((1, 16)), name="first")), name="head"))
    study = collect_study(
        model,
        generate_normal_samples(1, 16),
        eval_arrays=generate_normal_samples(1, 16, seed=2),
        target="aries",
        task="none",
    )
    calibwb.analyze(study, overrides=["head=16"])
    report = calibwb.signoff(study)
    assert (report.scheme.name, report.scheme.weights) == ("W8A8/16", "per-channel symmetric int8")
    assert [item.layer for item in report.scheme.raised_layers] == ["head"]
    assert "rounding" in report.scheme.inferred_rules
    assert {"wide_type", "chip", "chips"}.isdisjoint(report.scheme.inferred_rules)
    page = (study / "review" / "report.html").read_text()
    assert all(text in page for text in ("held.npz", "W8A8/16", "head (output int16)", "rounding"))


def test_verify_covers_every_file_that_affects_a_result(study):
    calibwb.signoff(study)
    calibwb.decide(study, "approved", "Reviewer 1")
    edited = ["layout.npz", "frozen.npz", "current.json", "scored.txt", "review/junit.xml"]
    for name in [*edited, "compiler/.env", "compiler/numpy.pyc", "host/__pycache__/infer.cpython-311.pyc"]:
        path = study / name
        original = path.read_bytes() if name in edited else None
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"0\n" if name == "scored.txt" else (original or b"") + b" ")
        assert not calibwb.verify(study).intact, name
        path.unlink()
        if original is not None:
            path.write_bytes(original)
    (study / "review" / "signed.pdf").write_bytes(b"signed")
    py_compile.compile(study / "host" / "infer.py", invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    calibwb.analyze(study, name="later", method="mse")
    calibwb.compare(study, "int8.npy")
    assert calibwb.verify(study).intact


def test_verify_covers_every_field_of_the_record(study):
    calibwb.signoff(study)
    path = study / "review" / "report.json"
    record = json.loads(path.read_text())
    edits = {"summary": "Fine.", "created": "never", "samples": 9, "runs_scored": 1, "outputs": [], "versions": {}}
    edits |= {"scheme": None, "holdout_source": "", "format": 1, "junit_sha256": "", "policy_file": "absent.toml"}
    for key, value in edits.items():
        path.write_text(json.dumps(record | {key: value}))
        assert not calibwb.verify(study).intact, key
    path.write_text(json.dumps(record))
    assert calibwb.verify(study).intact


def test_experiment_has_its_own_report_and_decisions(study):
    calibwb.signoff(study)
    approved = calibwb.decide(study, "approved", "Reviewer 1")
    assert calibwb.signoff(study, run="other").directory == "review/runs/other"
    with pytest.raises(calibwb.InputError, match="Switch with `runs"):
        calibwb.decide(study, "approved", "Reviewer 2", "Why not", run="other")
    calibwb.decide(study, "rejected", "Reviewer 2", run="other")
    assert json.loads((study / "review" / "report.json").read_text()) == json.loads(approved.model_dump_json())
    results = [calibwb.verify(study), calibwb.verify(study, run="other")]
    assert [(item.intact, [decision.name for decision in item.decisions]) for item in results] == [
        (True, ["Reviewer 1"]),
        (True, ["Reviewer 2"]),
    ]


def test_control_characters_leave_the_report_well_formed(tmp_path):
    study = create_dense_study(tmp_path, "out\x1b[0m\x08\ufffe<b>")
    calibwb.signoff(study)
    calibwb.decide(study, "approved", "Reviewer\x07", "a\x00b")
    names = [case.get("name") for case in ElementTree.parse(study / "review" / "junit.xml").getroot()]
    assert r"Centred SQNR of out\x1b[0m\x08\ufffe<b>" in names
    assert not set((study / "review" / "report.html").read_text()) & set("\x00\x07\x08\x1b\ufffe")
    assert calibwb.verify(study).intact


def test_writer_is_refused_while_the_report_is_written(study, monkeypatch):
    started = threading.Event()
    resume = threading.Event()
    render_junit = document.render_junit

    def pause_and_render(report):
        started.set()
        resume.wait(30)
        return render_junit(report)

    monkeypatch.setattr(document, "render_junit", pause_and_render)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(calibwb.signoff, study)
        assert started.wait(30)
        with pytest.raises(calibwb.InputError, match="Another command"):
            calibwb.runs(study, use="other")
        resume.set()
    assert future.result().verdict == "pass" and calibwb.verify(study).intact


@pytest.mark.parametrize(
    ("name", "evidence", "verdict"),
    [("format-1-device", "device", "pass"), ("format-1-failed-device", "simulated", "fail")],
)
def test_released_approval_stands_after_a_new_signoff(tmp_path, name, evidence, verdict):
    study = shutil.copytree(STORED_DIRECTORY / name, tmp_path / "study")
    before = calibwb.verify(study)
    report = calibwb.signoff(study, evidence=evidence)
    assert (before.changes, before.decisions[0].stale) == ([], [])
    assert (report.verdict, report.decisions[0].stale) == (verdict, [])
    assert calibwb.verify(study).intact
    assert (study / "study.json").read_bytes() == (STORED_DIRECTORY / name / "study.json").read_bytes()
    assert sorted(path.name for path in (study / "review").iterdir()) == [
        "junit.xml",
        "report.html",
        "report.json",
        "summary.md",
    ]


def test_released_pass_cannot_be_approved_if_this_release_fails_it(tmp_path):
    study = shutil.copytree(STORED_DIRECTORY / "format-1-failed-device", tmp_path / "study")
    with pytest.raises(calibwb.InputError, match="out of date"):
        calibwb.decide(study, "approved", "Reviewer 2")
    calibwb.compare(study, withdraw="Wrong board")
    assert "device-withdrawn" in get_finding_codes(calibwb.signoff(study))


def test_edits_of_a_released_report_and_downgrades_are_detected(tmp_path):
    study = shutil.copytree(STORED_DIRECTORY / "format-1", tmp_path / "study")
    path = study / "review" / "report.json"
    released = json.loads(path.read_text())
    passing_gates = [gate | {"verdict": "pass"} for gate in released["gates"]]
    edits = [{"verdict": "pass"}, {"gates": passing_gates}, {"gates": released["gates"][1:]}, {"findings": []}]
    for edit in [*edits, {"samples": 2400}, {"policy": released["policy"] | {"min_samples": 1}}]:
        path.write_text(json.dumps(released | edit))
        assert not calibwb.verify(study).intact, edit
    calibwb.signoff(study)
    record = json.loads(path.read_text())
    record["hashes"] = {key: record["hashes"][key] for key in released["hashes"]}
    path.write_text(json.dumps({key: record[key] for key in released}))
    assert not calibwb.verify(study).intact


def test_new_policy_field_changes_the_hash_only_when_set():
    class ExtendedPolicy(SignoffPolicy):
        future_limit: float = 1.0

    released_hash = json.loads((STORED_DIRECTORY / "format-1" / "review" / "report.json").read_text())["hashes"][
        "policy"
    ]
    assert hash_policy(ExtendedPolicy()) == released_hash != hash_policy(ExtendedPolicy(future_limit=2))
