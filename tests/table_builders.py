"""Open tables as `collect` does, without writing a study."""

import tempfile
from pathlib import Path

import numpy as np

from calibwb.collectors.config import CollectConfig
from calibwb.collectors.preprocessing.pipeline import SamplePreprocessor
from calibwb.collectors.source_model import SourceModel
from calibwb.collectors.sources.tabular import open_table_source
from calibwb.profiles.loader import load_profile


def open_source(model, data, eval_data=None, transform=None, **options):
    settings = CollectConfig.parse(options, "The settings")
    preprocessor = SamplePreprocessor(SourceModel.load(model, settings, load_profile("ort")), settings, transform)
    return open_table_source(data, eval_data, preprocessor, Path(tempfile.mkdtemp(dir=model.parent)))


def load_inputs(dataset):
    """Return the input `x` of every sample of `dataset`, as [samples, values]."""
    return np.array([dataset.load(index).inputs["x"].ravel() for index in range(dataset.count)])


def load_truths(dataset):
    truths = [dataset.load(index).truth for index in range(dataset.count)]
    return [truth if truth is None else truth.tolist() for truth in truths]


def save_csv(frame, path, **options):
    frame.to_csv(path, index=False, **options)
    return path
