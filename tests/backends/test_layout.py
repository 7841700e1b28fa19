"""Derived input layouts, each compiler's sample files, and the audit of existing calibration sets."""

import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
from builders import ModelBuilder, collect_study, create_runner, generate_normal_samples, get_finding_codes, run_cli
from hypothesis import given
from hypothesis import strategies as st

import calibwb
from calibwb.common.parameters import format_for_cli
from calibwb.graph.io import read_model
from calibwb.graph.passes.constant_folding import fold_constants
from calibwb.layout.inference import derive_layouts
from calibwb.profiles.loader import load_profile
from calibwb.study.storage import Study

# The tools that `calibwb toolchain install` does not offer.
MOCKED_MODULES = ("qbcompiler", "hailo_sdk_client", "modelopt", "modelopt.onnx", "modelopt.onnx.quantization")


def derive_aries_layouts(net, directory, *outputs, choice="auto"):
    return derive_layouts(fold_constants(read_model(net.save(directory, *outputs))), load_profile("aries"), choice)


@given(
    sizes=st.lists(st.integers(2, 5), min_size=3, max_size=3), order=st.permutations([1, 2, 3]), convolves=st.booleans()
)
def test_any_leading_movement_folds(tmp_path_factory, sizes, order, convolves):
    net = ModelBuilder()
    x = generate_normal_samples(1, int(np.prod(sizes)))[0]
    moved = x.reshape(1, *sizes).transpose(0, *order)
    y = net.Transpose(net.Reshape(net.input(x.shape), [1, *sizes]), perm=[0, *order])
    y = net.Conv(y, net.weight(2, moved.shape[1], 1, 1)) if convolves else net.dense(y, moved.shape[-1], 2)
    (layout,) = derive_aries_layouts(net, tmp_path_factory.mktemp("fold"), y)
    assert np.array_equal(layout.apply_permutation(x), np.moveaxis(moved[0], 0, -1) if convolves else moved[0])
    assert np.array_equal(layout.invert_permutation(layout.apply_permutation(x)), x)


def test_features_are_transposed_and_overlapping_patches_are_not_folded(tmp_path):
    net = ModelBuilder()
    x = generate_normal_samples(1, 8, 30)[0]
    features = net.Conv(net.input((1, 8, 30)), net.weight(4, 8, 3))
    patches = net.dense(net.Gather(net.input((1, 20), "wave"), np.arange(8) + 4 * np.arange(4)[:, None], axis=1), 8, 2)
    first, second = derive_aries_layouts(net, tmp_path, features, patches)
    assert np.array_equal(first.apply_permutation(x), x.transpose(0, 2, 1))
    assert (second.sample_shape, second.permuted) == ([1, 1, 20], False)


def test_consumers_with_different_channel_axes_keep_the_order(tmp_path):
    net = ModelBuilder()
    (layout,) = derive_aries_layouts(net, tmp_path, net.conv(net.input((1, 8, 4, 16))), net.dense("x"))
    assert not layout.permuted and "disagree" in " ".join(layout.derivation)


@pytest.mark.parametrize(
    ("choice", "axes"), [("none", None), ("nchw", (0, 1, 2)), ("nhwc", (1, 2, 0)), ("4,6,8", (1, 2, 0))]
)
def test_a_manual_layout_replaces_the_derived_one(tmp_path, choice, axes):
    net = ModelBuilder()
    x = generate_normal_samples(1, 8, 4, 6)[0]
    (layout,) = derive_aries_layouts(net, tmp_path, net.conv(net.input(x.shape)), choice=choice)
    assert np.array_equal(layout.apply_permutation(x), x[0].transpose(axes) if axes else x)


def read_input_list(path):
    return [[entry.rpartition(":=")[2] for entry in line.split()] for line in Path(path).read_text().splitlines()]


def read_aries(calls, inputs):
    call = calls["qbcompiler"].mxq_compile_V2.call_args.kwargs
    assert {name: array.shape for name, array in call["feed_dict"].items()} == dict.fromkeys(inputs, (1, 3, 4, 6))
    if len(inputs) == 1:
        return [[np.load(file)] for file in sorted(Path(call["calib_data_path"]).iterdir())]
    index = json.loads(Path(call["calib_data_path"]).read_text())
    assert index["info"] == {"input names": inputs, "input shapes": [[4, 6, 3]] * 2}
    return [list(map(np.load, row)) for row in index["calib paths"]]


def create_qnn_reader(shape):
    def read(calls, inputs):
        command = calls["run"].call_args.args[0]
        path = command[command.index("--input_list") + 1]
        assert len(inputs) == 1 or Path(path).read_text().startswith(f"{inputs[0]}:=/")
        return [[np.fromfile(file, "<f4").reshape(shape) for file in row] for row in read_input_list(path)]

    return read


def read_stacks(stacks):
    return list(zip(*stacks.values() if isinstance(stacks, dict) else [stacks], strict=True))


# How to get the samples from a compile script's call of the vendor's tool, and what an NCHW sample must become.
SAMPLE_READERS = {
    "aries": (read_aries, lambda x: x[0].transpose(1, 2, 0)),
    "qnn": (create_qnn_reader((1, 3, 4, 6)), lambda x: x),
    "qnn-legacy": (create_qnn_reader((4, 6, 3)), lambda x: x[0].transpose(1, 2, 0)),
    "hailo": (
        lambda calls, _: read_stacks(calls["hailo_sdk_client"].ClientRunner().optimize.call_args.args[0]),
        lambda x: x[0].transpose(1, 2, 0),
    ),
    "tensorrt": (
        lambda calls, _: read_stacks(calls["modelopt.onnx.quantization"].quantize.call_args.kwargs["calibration_data"]),
        lambda x: x[0],
    ),
}


def run_with_mock_vendors(script, monkeypatch):
    """Run `script` with mocks for the vendors' modules and for subprocess.run, and return the mocks by name."""
    calls = {name: MagicMock() for name in [*MOCKED_MODULES, "run"]}
    calls["hailo_sdk_client"].ClientRunner().compile.return_value = b""
    for name in MOCKED_MODULES:
        monkeypatch.setitem(sys.modules, name, calls[name])
    monkeypatch.setattr(subprocess, "run", calls["run"])
    try:
        runpy.run_path(str(script))
    except SystemExit as error:
        assert error.code == 0
    return calls


def create_study(target, inputs, directory):
    net = ModelBuilder()
    model = net.save(directory, *(net.conv(net.input((1, 3, 4, 6), name), net.weight(8, 3, 3, 3)) for name in inputs))
    return collect_study(
        model,
        {name: generate_normal_samples(1, 3, 4, 6, count=12, seed=seed) for seed, name in enumerate(inputs)},
        target=target,
    )


@pytest.mark.parametrize("inputs", [["x"], ["x", 'it\'s/"b"']], ids=["one input", "two inputs"])
@pytest.mark.parametrize("target", SAMPLE_READERS)
def test_each_compiler_gets_its_own_format(tmp_path, monkeypatch, target, inputs):
    monkeypatch.chdir(tmp_path)
    study = create_study(target, inputs, tmp_path)
    moved = Path(shutil.copytree(study / "compiler", tmp_path / "in a container" / "모델"))
    read, arrange_sample = SAMPLE_READERS[target]
    actual = read(run_with_mock_vendors(moved / "compile.py", monkeypatch), inputs)
    expected = [[arrange_sample(sample[name]) for name in inputs] for sample in Study(study).calibration]
    assert np.array_equal(actual, expected) and np.array(actual).dtype == np.float32
    monkeypatch.undo()
    monkeypatch.chdir(tmp_path)
    calibwb.analyze(study, method="percentile")
    run_with_mock_vendors(study / "compiler" / "compile.py", monkeypatch)


@pytest.mark.parametrize("target", ["aries", "rknn", "qnn-legacy", "hailo", "tensorrt", "ort", "litert"])
def test_a_vendors_set_passes_the_audit_and_can_be_collected_again(tmp_path, target):
    study = create_study(target, ["x"], tmp_path)
    path = next(
        study / "compiler" / name
        for name in ("dataset.txt", "input_list.txt", "calib.npy", "calib")
        if (study / "compiler" / name).exists()
    )
    assert not calibwb.audit(tmp_path / "model.onnx", path, target=target).findings
    calibwb.collect(tmp_path / "model.onnx", path, tmp_path / "again", from_target=target, holdout=0)
    first, again = (
        {entry.id for entry in Study(directory).calibration.entries} for directory in (study, tmp_path / "again")
    )
    assert first == again


def test_the_audit_names_the_shape_and_its_command_repairs_it(tmp_path, demo_source):
    (tmp_path / "existing").mkdir()
    for file in sorted((demo_source / "compiler" / "calib").iterdir())[:8]:
        np.save(tmp_path / "existing" / file.name, np.load(file).reshape(1, 512, 1))
    model = demo_source / "compiler" / "model.onnx"
    (finding,) = calibwb.audit(model, tmp_path / "existing").findings
    assert "[1,512,1]" in finding.message and "must be [1,8,64]" in finding.message
    assert run_cli(*shlex.split(format_for_cli(finding.fix).partition("calibwb ")[2]), cwd=tmp_path).returncode == 0
    assert not calibwb.audit(model, tmp_path / "repaired-study" / "compiler" / "calib").findings


def test_the_audit_finds_a_reshape_and_names_zeros_first(tmp_path):
    net = ModelBuilder()
    model = net.save(tmp_path, net.Conv(net.input((1, 3, 16, 16)), net.weight(4, 3, 1, 1)))
    smooth = generate_normal_samples(3, 16, 16, count=8).cumsum(axis=2).cumsum(axis=3)
    np.save(tmp_path / "right.npy", smooth.transpose(0, 2, 3, 1))
    np.save(tmp_path / "reshaped.npy", smooth.reshape(8, 16, 16, 3))
    np.save(tmp_path / "zeros.npy", np.zeros((8, 16, 16, 3), np.uint8))
    assert not get_finding_codes(calibwb.audit(model, tmp_path / "right.npy"))
    assert get_finding_codes(calibwb.audit(model, tmp_path / "reshaped.npy")) == {"wrong-order"}
    assert [item.code for item in calibwb.audit(model, tmp_path / "zeros.npy").findings] == ["all-zero", "wrong-dtype"]


def test_the_host_example_runs_and_reproduces_the_model(demo_source, forecaster, tmp_path):
    subprocess.run([sys.executable, demo_source / "host" / "infer.py"], cwd=tmp_path, check=True, env=os.environ)
    sample = next(iter(Study(demo_source).holdout))
    actual = runpy.run_path(str(demo_source / "host" / "infer.py"))["predict"](sample)
    assert actual["forecast"] == pytest.approx(create_runner(forecaster)(sample)["forecast"], rel=2e-3)
