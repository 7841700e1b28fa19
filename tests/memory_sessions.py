"""Quantization sessions whose samples are in memory."""

import numpy as np

from calibwb.analysis.session import QuantizationSession
from calibwb.graph.io import read_model
from calibwb.graph.pipeline import prepare_graph
from calibwb.profiles.loader import load_profile
from calibwb.quantization.recipe import QuantizationRecipe
from calibwb.samples.sample_store import Batch, SampleMetadata
from calibwb.tuning.candidate import Candidate


class ArraySamples:
    """A `SampleLoader` over the samples of the input `x`."""

    def __init__(self, samples):
        self.samples = samples
        self.load_count = 0

    def __len__(self):
        return len(self.samples)

    def load(self, indices):
        self.load_count += 1
        entries = [SampleMetadata(id=f"{index:x}", origin=str(index)) for index in indices]
        return Batch(np.array(indices), {"x": self.samples[list(indices)]}, entries, [None] * len(entries))

    def select_subset(self, count, among=None):
        return list(range(len(self)) if among is None else among)[:count]

    def split_fit_and_validation(self):
        fit_count = 3 * len(self) // 4
        return list(range(fit_count)), list(range(fit_count, len(self)))


def build_candidate(model_path, samples, target="ort"):
    graph = prepare_graph(read_model(model_path), {"x": samples.shape[1:]}, {})
    return Candidate(QuantizationSession(graph, load_profile(target), ArraySamples(samples)), QuantizationRecipe())
