"""Jobs that time parts of calibwb inside one process, excluding its imports. This prints one JSON line."""

import json
import pickle
import sys
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from cases import WORK_DIRECTORY, Results

from calibwb.analysis.error_jobs import CumulativeErrorJob
from calibwb.analysis.scoring import create_output_evaluator
from calibwb.analysis.session import open_session
from calibwb.collectors.config import CollectConfig
from calibwb.collectors.preprocessing.pipeline import SamplePreprocessor
from calibwb.collectors.sampling import Sampler
from calibwb.collectors.source_model import SourceModel
from calibwb.collectors.sources.registry import open_source
from calibwb.engine.checkpoints import save_checkpoint
from calibwb.engine.scheduler import ExecutionConfig, measure_shard
from calibwb.graph.ir import Graph
from calibwb.metrics.accumulator import Accumulator
from calibwb.profiles.loader import load_profile
from calibwb.quantization.recipe import QuantizationRecipe
from calibwb.quantization.simulator import FakeQuantModel
from calibwb.samples.sample_store import Batch
from calibwb.study.storage import Study


def time_call(function: Callable[[], object]) -> float:
    return timeit.timeit(function, setup="gc.enable()", number=1)


@dataclass
class ForwardPassJob:
    """The simulated INT8 pass, with no measurement."""

    simulation: FakeQuantModel
    title: str = "Simulating"

    @property
    def graph(self) -> Graph:
        return self.simulation.reference.graph

    def measure(self, batch: Batch, accumulator: Accumulator) -> None:
        self.simulation.run(batch.inputs)


def time_passes(study_path: str) -> Results:
    """Time percentile calibration from an empty cache up to a finished plan, and then the simulated pass."""
    study = Study(study_path)
    session = open_session(study, study.manifest.profile, ExecutionConfig())
    calibration_seconds = time_call(
        lambda: session.build_plan(QuantizationRecipe(method="percentile"), {}, session.calibrate())
    )
    job = ForwardPassJob(session.build_simulation(QuantizationRecipe(), {}, session.calibrate()))
    indices = range(min(len(study.holdout), 512 if calibration_seconds < 3 else 32))
    session.run_job(job, study.holdout, indices[:2])
    pass_seconds = time_call(lambda: session.run_job(job, study.holdout, indices))
    return {"calibration": calibration_seconds, "per_sample": pass_seconds / len(indices)}


def time_shard(study_path: str) -> Results:
    """Time one shard on a worker, and its loading, sending and merging on the client."""
    study = Study(study_path)
    session = open_session(study, study.manifest.profile, ExecutionConfig())
    simulation = session.build_simulation(QuantizationRecipe(), {}, session.calibrate())
    job = CumulativeErrorJob(simulation, session.calibrate_probe_weights(), create_output_evaluator(study))
    batch_size = session.compute.choose_thread_and_batch_size(session.graph, gradients=False)[1]
    indices = range(min(session.compute.choose_shard_size(session.graph), len(study.holdout)))

    def load_batches() -> list[Batch]:
        return [study.holdout.load(indices[start : start + batch_size]) for start in range(0, len(indices), batch_size)]

    client_seconds = time_call(load_batches)
    batches = load_batches()
    torch.set_num_threads(1)
    result = measure_shard(job, batches)
    worker_seconds = time_call(lambda: measure_shard(job, batches))
    total = Accumulator().merge(result)
    client_seconds += time_call(lambda: pickle.dumps((batches, result)))
    client_seconds += time_call(lambda: save_checkpoint(total.merge(result), study.paths.cache / "shard.npz"))
    return {"samples": len(indices), "work": worker_seconds, "client": client_seconds}


def time_image_reading(model_path: str, image_directory: str) -> Results:
    """Time the decoding and preprocessing of 300 images, as the best of five runs."""
    config = CollectConfig(preset="imagenet", samples=300, holdout=0)
    preprocessor = SamplePreprocessor(SourceModel.load(Path(model_path), config, load_profile("ort")), config, None)

    def read_images() -> None:
        source = open_source(image_directory, None, preprocessor, WORK_DIRECTORY)
        for _ in Sampler(source, config, 1).draw_calibration(set()):
            pass

    return {"job_seconds": min(time_call(read_images) for _ in range(5))}


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
