import shutil
from pathlib import Path

import pytest
from builders import ModelBuilder, collect_study, generate_normal_samples

import calibwb


@pytest.fixture(scope="session")
def create_study():
    """Return a function that analyzes a small forecaster, whose mean is subtracted and restored on the host."""

    def create(directory, target, sample_count=256):
        directory.mkdir(exist_ok=True)
        net = ModelBuilder()
        mean = net.ReduceMean(net.input((1, 24, 3)), axes=[1])
        hidden = net.Relu(net.dense(net.Transpose(net.Sub("x", mean), perm=[0, 2, 1]), 24, 32))
        output = net.Add(net.Transpose(net.dense(hidden, 32, 12), perm=[0, 2, 1]), mean, out="y")
        samples = 5 + generate_normal_samples(1, 24, 3, count=sample_count)
        study = collect_study(net.save(directory, output), samples, target=target)
        calibwb.analyze(study)
        return Path(study)

    return create


@pytest.fixture(scope="session")
def ort_source(create_study, tmp_path_factory):
    return create_study(tmp_path_factory.mktemp("ort"), "ort")


@pytest.fixture
def study(ort_source, tmp_path):
    return Path(shutil.copytree(ort_source, tmp_path / "my study"))
