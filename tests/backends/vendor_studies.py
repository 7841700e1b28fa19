"""Small studies for the tests that run a vendor's toolchain."""

import pytest
from builders import ModelBuilder, collect_study, generate_normal_samples

import calibwb
from calibwb.toolchains.installer import Toolchain
from calibwb.toolchains.recipe import load_recipe

# Unequal sizes, so that a wrong axis order cannot pass.
IMAGE_SHAPE = (1, 8, 6, 10)


def require_toolchain(target):
    toolchain = Toolchain(load_recipe(target))
    if not toolchain.is_installed:
        pytest.skip(f"the {target} toolchain is not installed; run: calibwb toolchain install {target}")
    return toolchain


def create_analyzed_study(directory, build_outputs, target, **options):
    """Return a study of the model whose outputs `build_outputs(net)` returns, analyzed with `options`."""
    directory.mkdir(parents=True, exist_ok=True)
    net = ModelBuilder()
    model = net.save(directory, *build_outputs(net))
    shapes = {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in net.inputs}

    def generate_samples(count, first_seed):
        return {
            name: generate_normal_samples(*shape, count=count, seed=seed)
            for seed, (name, shape) in enumerate(shapes.items(), first_seed)
        }

    study = collect_study(model, generate_samples(16, 0), eval_arrays=generate_samples(8, 100), target=target)
    calibwb.analyze(study, **options)
    return study


def add_gelu(net, x, factor=0.5):
    """Add GELU as torch.onnx.export writes it below opset 20."""
    return net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)), factor)


def add_silu(net, x, **attributes):
    return net.Mul(x, net.Sigmoid(x), **attributes)


def assert_prediction_holds(result, tolerance_db):
    predicted = {output.name: output.centred_db for output in result.simulation.outputs}
    measured = {output.name: output.centred_db for output in result.device.outputs}
    assert measured == pytest.approx(predicted, abs=tolerance_db), (predicted, measured)
