"""W8A16, 16-bit weights and a byte budget, in the vendors' own simulators."""

import pytest
from builders import IMAGE, ModelBuilder, collect_study, generate_normal_samples

import calibwb

pytestmark = pytest.mark.toolchain


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("qnn", {"activation_bits": 16}),
        ("qnn", {"budget": "bytes:70%"}),
        ("rknn", {"activation_bits": 16}),
        ("rknn", {"budget": "bytes:70%"}),
    ],
    ids=str,
)
def test_simulator_confirms_the_gain(tmp_path, target, options):
    if not any(item.installed for item in calibwb.list_toolchains().toolchains if item.target == target):
        pytest.skip(f"the {target} toolchain is not installed; run: calibwb toolchain install {target}")
    net = ModelBuilder()
    # Two equal input channels have large weights that cancel, so the weights cause much of the error.
    weight = net.weight(8, 8, 1, 1)
    weight[:, 0] += 6
    weight[:, 1] -= 6
    model = net.save(tmp_path, net.conv(net.Relu(net.conv(net.Relu(net.conv(net.input(IMAGE), weight))))))
    samples = generate_normal_samples(*IMAGE, count=48)
    samples[:, :, 1] = samples[:, :, 0]
    study = collect_study(model, samples, target=target, samples=32, holdout=16)
    w8a8 = calibwb.tune(study)
    run = calibwb.tune(study, **options)
    assert any(override.weight_bits for override in run.recipe.overrides) == (target == "qnn" and "budget" in options)
    measured_db = calibwb.compile(study).device.outputs[0].sqnr_db
    print(target, options, w8a8.outputs[0].sqnr_db, run.outputs[0].sqnr_db, measured_db)
    assert measured_db == pytest.approx(run.outputs[0].sqnr_db, abs=1.5)
    assert measured_db > w8a8.outputs[0].sqnr_db + 0.2
