"""`compare`, with ONNX Runtime's integer kernels as the device, run through the exported script."""

import runpy

import numpy as np
import pytest
from builders import ModelBuilder, collect_study, create_runner, generate_normal_samples, get_finding_codes

import calibwb
from calibwb.backends.artifacts import build_partitioned_model
from calibwb.graph.io import write_model
from calibwb.quantization.qdq_export import insert_qdq_nodes
from calibwb.study.storage import Study


@pytest.fixture
def study(tmp_path):
    """[1,24,3] to [1,12,3], with a scaler on the host and channels that the compiler's layout moves."""
    net = ModelBuilder()
    mean = net.ReduceMean(net.input((1, 24, 3)), axes=[1])
    hidden = net.Relu(net.dense(net.Transpose(net.Sub("x", mean), perm=[0, 2, 1]), 24, 32), out="hidden")
    y = net.Add(net.Transpose(net.dense(hidden, 32, 12), perm=[0, 2, 1]), mean, out="y")
    study_path = collect_study(net.save(tmp_path, y), 5 + generate_normal_samples(1, 24, 3, count=256), target="aries")
    calibwb.analyze(study_path)
    return study_path


def compute_device_outputs(study, transform_input=lambda saved: saved):
    """Run the exported script, and return its stacked outputs, which precede the host's post-processing."""
    device = build_partitioned_model(Study(study)).device
    directory = study.parent / "device"
    write_model(insert_qdq_nodes(device, Study(study).load_run().plan), study.parent / "npu.onnx")
    run = create_runner(study.parent / "npu.onnx", fused=True, x64quantprecision="1")
    calibwb.export(study, directory, format="device-inputs")
    runpy.run_path(str(directory / "run_device.py"))["main"](
        lambda arrays: run({device.inputs[0]: transform_input(arrays[0]).transpose(0, 2, 1)}).values()
    )
    return np.stack([np.load(file)["arr_0"] for file in sorted((directory / "outputs").iterdir())])


def compare_stack(study, stacked, **options):
    np.save(study.parent / "outputs.npy", stacked)
    return calibwb.compare(study, study.parent / "outputs.npy", **options)


def test_correct_outputs_agree_in_every_format(study, tmp_path):
    outputs = compute_device_outputs(study)
    means = np.stack([sample["x"].mean(axis=1, keepdims=True) for sample in Study(study).holdout])
    scale = abs(outputs).max() / 30_000
    for index, output in enumerate(outputs):
        (tmp_path / "raw" / f"Result_{index}").mkdir(parents=True)
        np.rint(output / scale + 7).astype(np.int16).tofile(tmp_path / "raw" / f"Result_{index}" / "out.raw")
    results = [
        calibwb.compare(study, tmp_path / "device" / "outputs"),
        compare_stack(study, outputs.transpose(0, 1, 3, 2)),
        calibwb.compare(study, tmp_path / "raw", dtype="int16", scale=scale, zero_point=7),
        compare_stack(study, outputs + means),
    ]
    assert [(result.agrees, result.stage) for result in results] == [(True, "device")] * 3 + [(True, "final")]
    assert [result.device.outputs[0].centred_db for result in results] == pytest.approx(
        [results[0].simulation.outputs[0].centred_db] * 4, abs=0.5
    )
    report = calibwb.signoff(study, evidence="device")
    assert (report.verdict, report.outputs) == ("pass", results[-1].device.outputs)
    assert "from a device" in (study / "review" / "report.html").read_text()


@pytest.mark.parametrize(
    ("gap", "corrupt_outputs"),
    [
        ("sample-order", lambda outputs: np.random.default_rng(0).permutation(outputs)),
        ("output-layout", lambda outputs: outputs.transpose(0, 1, 3, 2).reshape(outputs.shape)),
        ("scale", lambda outputs: outputs * 1.7 + 0.2),
        ("unknown", lambda outputs: outputs + generate_normal_samples(*outputs.shape, count=1)[0] / 4),
    ],
)
def test_other_gaps_are_named_and_fail_the_sign_off(study, gap, corrupt_outputs):
    assert compare_stack(study, corrupt_outputs(compute_device_outputs(study))).gap == gap
    assert calibwb.signoff(study, evidence="device").verdict == "fail"


def test_transposed_inputs_are_named(study):
    result = compare_stack(
        study, compute_device_outputs(study, lambda saved: saved.transpose(0, 2, 1).reshape(saved.shape))
    )
    assert result.gap == "input-layout" and "transposed" in result.explanation


def test_layer_dumps_show_the_first_diverging_layer(study, tmp_path):
    outputs = compute_device_outputs(study)
    dumps = np.load(
        calibwb.capture_study(study, ["x_scaled", "t3"], tmp_path / "layers.npz", samples=len(outputs)).path
    )
    np.savez(tmp_path / "all.npz", out=outputs, x_scaled=dumps["int8/x_scaled"], hidden=1.2 * dumps["int8/t3"])
    result = calibwb.compare(study, tmp_path / "all.npz")
    assert [layer.name for layer in result.layers] == ["x_scaled", "t3"]
    assert get_finding_codes(result) == {"device-diverges"} and result.findings[0].where == "t3"


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((5, 36)), "128 held-out"),
        (np.zeros((128, 7)), r"\[1,12,3\]"),
        (np.zeros((128, 36), np.int8), "`scale`"),
    ],
)
def test_outputs_that_do_not_fit_are_refused(study, array, message):
    with pytest.raises(calibwb.InputError, match=message):
        compare_stack(study, array)
