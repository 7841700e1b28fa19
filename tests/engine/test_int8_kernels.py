"""The integer kernels, against the same ops in float64."""

import numpy as np
import pytest
import torch
from builders import ModelBuilder, collect_study, generate_normal_samples
from torch.nn import functional

from calibwb.analysis.session import open_session
from calibwb.engine.int8_kernels import has_exact_int8_products
from calibwb.engine.scheduler import ExecutionConfig
from calibwb.quantization.recipe import LayerOverride, QuantizationRecipe
from calibwb.study.storage import Study

pytestmark = pytest.mark.skipif(
    not has_exact_int8_products(), reason="this processor has no VNNI, so products are floats"
)

# The input shape, the weight shape, a function that adds the node, and the equivalent torch function.
CASES = {
    "MatMul": ((1, 5, 96), (96, 256), lambda net, x, w, b: net.Add(net.MatMul(x, w), b), lambda x, w, b: x @ w + b),
    "Gemm": ((3, 96), (256, 96), lambda net, *xs: net.Gemm(*xs, transB=1), functional.linear),
    "padded Conv": (
        (1, 8, 9, 9),
        (256, 8, 3, 3),
        lambda net, *xs: net.Conv(*xs, pads=[2, 1, 2, 1], strides=[2, 1], dilations=[2, 1]),
        lambda *xs: functional.conv2d(*xs, (2, 1), (2, 1), (2, 1)),
    ),
    "grouped Conv": (
        (2, 32, 6, 6),
        (256, 8, 3, 3),
        lambda net, *xs: net.Conv(*xs, group=4, auto_pad="SAME_UPPER"),
        lambda *xs: functional.conv2d(*xs, padding=1, groups=4),
    ),
}


def build_simulation(directory, case, target="ort", **recipe):
    shape, weight, add_node, _ = CASES[case]
    net = ModelBuilder()
    # Weights and inputs near their limits, where 16-bit sums would saturate.
    w = net.constant(np.sign(net.weight(*weight)) + net.weight(*weight), "w")
    b = net.constant(net.weight(256), "b")
    model = net.save(directory, add_node(net, net.input(shape), w, b))
    study = Study(
        collect_study(model, np.tanh(3 * generate_normal_samples(*shape)) + 0.3, target=target, layout="none")
    )
    session = open_session(study, study.manifest.profile, ExecutionConfig())
    return study, session.build_simulation(QuantizationRecipe(**recipe), {}, session.calibrate())


@pytest.mark.parametrize("settings", [{}, {"target": "aries"}, {"weights": "tensor"}], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_integer_products_are_exact(tmp_path, case, settings):
    study, simulation = build_simulation(tmp_path, case, **settings)
    assert simulation.integer_executor is not simulation.executor
    for indices in (range(4), range(1)):
        inputs = study.holdout.load(indices).inputs
        [actual] = simulation.integer_executor.run(
            inputs, lambda name, x: simulation.fake_quantize_activation(name, x) if name == "x" else x
        ).values()
        constants = study.graph.constants | simulation.constants
        x = simulation.plan.activations["x"].fake_quantize(inputs["x"])
        w, b = constants["w"], constants["b"]
        expected = [CASES[case][3](*(torch.tensor(array).double() for array in (sample, w, b))) for sample in x]
        np.testing.assert_allclose(actual, np.stack(expected), atol=2e-5)


@pytest.mark.parametrize("override", ["*=16", "*=w16"])
def test_wider_dtypes_use_float_kernels(tmp_path, override):
    _, simulation = build_simulation(tmp_path, "MatMul", overrides=[LayerOverride.from_text(override)])
    assert simulation.integer_executor is simulation.executor
