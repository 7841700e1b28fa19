"""Importing PyTorch models, and capturing their tensors."""

import json
import sys

import numpy as np
import onnx
import pytest
import torch
from builders import IMAGE, create_runner, generate_normal_samples, save_two_conv_model
from torch import nn

import calibwb
from calibwb.study.storage import Study


class ResidualBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1)
        self.norm = nn.BatchNorm2d(3)
        self.relu = nn.ReLU(inplace=True)
        self.drop = nn.Dropout()

    def forward(self, image):
        out = self.norm(self.conv(image))
        out += image
        return self.drop(self.relu(out))


def test_export_uses_eval_mode_and_restores_training_mode(tmp_path):
    model = ResidualBlock()
    x = torch.randn(1, 3, 8, 8)
    model.drop.eval()
    state = {key: value.clone() for key, value in model.state_dict().items()}
    result = calibwb.import_model(model, tmp_path / "m.onnx", x, target="warboy")
    assert "training mode" in result.findings[0].message and result.cases > 1
    assert [submodule.training for submodule in model.modules()] == [True, True, True, True, False]
    assert all(torch.equal(value, state[key]) for key, value in model.state_dict().items())
    assert onnx.load(tmp_path / "m.onnx").opset_import[0].version == 13
    assert create_runner(tmp_path / "m.onnx")({"image": x.numpy()})["output"] == pytest.approx(
        model.eval()(x).detach().numpy(), abs=1e-5
    )


def test_collect_accepts_factory_exported_program_and_module(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\ndef make():\n    return torch.nn.Sequential(torch.nn.Linear(4, 2)), torch.ones(1, 4)\n"
    )
    torch.export.save(
        torch.export.export(nn.Sequential(nn.Linear(4, 2)).eval(), (torch.ones(1, 4),)), tmp_path / "net.pt2"
    )
    for index, (model, example) in enumerate(
        [
            (f"{tmp_path / 'net.py'}:make", None),
            (tmp_path / "net.pt2", None),
            (nn.Sequential(nn.Linear(4, 2)), torch.ones(1, 4)),
        ]
    ):
        calibwb.collect(model, list(generate_normal_samples(1, 4)), tmp_path / f"study{index}", example_inputs=example)
        assert [layer.name for layer in calibwb.analyze(tmp_path / f"study{index}").layers if layer.op == "Linear"] == [
            "0"
        ]


class StatefulModule(nn.Module):
    calls = 0

    def forward(self, x):
        StatefulModule.calls += 1
        return x * StatefulModule.calls


class DataDependentModule(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("model", "message"),
    [(StatefulModule(), "differs from PyTorch"), (DataDependentModule(), "cannot export"), ("model.pt", "not read")],
)
def test_mismatched_export_is_not_written(tmp_path, model, message):
    with pytest.raises(calibwb.InputError, match=message):
        calibwb.import_model(model, tmp_path / "m.onnx", torch.ones(1, 4))
    assert not list(tmp_path.iterdir())


def test_a_missing_package_is_named_with_its_command(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "tinytimemixer"}')
    monkeypatch.setitem(sys.modules, "tsfm_public.models.tinytimemixer", None)
    with pytest.raises(calibwb.InputError, match="pip install --no-deps granite-tsfm"):
        calibwb.import_model(f"hf:{tmp_path}", tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("trace", "names"),
    [
        (lambda model: model, ["norm/batch_norm", "add_", "relu/relu"]),
        (torch.fx.symbolic_trace, ["norm", "add", "relu"]),
    ],
)
def test_capture_records_functional_and_in_place_ops(trace, names):
    model = ResidualBlock()
    x = torch.randn(2, 3, 8, 8)
    nodes = calibwb.capture(trace(model), x)
    norm, add, relu = (nodes[name] for name in names)
    assert model.norm.num_batches_tracked == 0 and model.training
    expected = model.eval().norm(model.conv(x)).detach().numpy()
    assert np.array_equal(norm.outputs[0], expected) and np.array_equal(add.inputs, [expected, x])
    assert np.array_equal(relu.inputs[0], expected + x.numpy()) and np.array_equal(relu.outputs[0], model(x).detach())


def test_capture_filters_and_streams_an_onnx_file(tmp_path):
    model = save_two_conv_model(tmp_path)
    x = generate_normal_samples(*IMAGE)[0]
    nodes = calibwb.capture(model, {"x": x}, only="Conv", out=tmp_path / "tensors")
    assert list(nodes) == list(json.loads((tmp_path / "tensors" / "index.json").read_text())) == ["first", "second"]
    assert not nodes["second"].outputs and np.array_equal(
        np.load(nodes["second"].file)["output_0"], create_runner(model)({"x": x})["second"]
    )


def test_capture_of_a_study(demo, tmp_path):
    saved = np.load(calibwb.capture_study(demo, ["head"], tmp_path / "head.npz", run="minmax", samples=3).path)
    run = Study(demo).load_run("minmax")
    quantized = (
        saved["int8/head"] / run.plan.activations[next(x.tensor for x in run.record.layers if x.name == "head")].scale
    )
    assert saved["fp32/head"].shape == (3, 1, 1, 96) and quantized == pytest.approx(quantized.round(), abs=1e-3)
    assert 0 < abs(saved["int8/head"] - saved["fp32/head"]).max() < 0.2
