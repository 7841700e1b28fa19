"""analyze and tune on a GPU and on the same machine's CPU. This suite needs a GPU, so it runs only when named."""

import os
import shutil
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from cases import Case, Results, Tables
from process import measure_function

import calibwb
from calibwb.study.storage import Study

_SAMPLE_COUNT = 64
_JOBS: dict[str, tuple[str, dict[str, str]]] = {
    "analyze": ("analyze", {}),
    "fast tune": ("tune", {"effort": "fast"}),
    "tune": ("tune", {}),
}


def generate_random_studies(directory: Path) -> Iterator[tuple[str, Path]]:
    """Yield studies of models with random weights and data. Their time is the real models', and their SQNR is not."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    tokens = rng.integers(1000, 30000, (2 * _SAMPLE_COUNT, 1, 64))
    models: dict[str, tuple[Any, dict[str, np.ndarray]]] = {
        "ResNet-50": (
            transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000)),
            {"pixel_values": rng.standard_normal((2 * _SAMPLE_COUNT, 1, 3, 224, 224), np.float32)},
        ),
        "DistilBERT": (
            transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig()),
            {"input_ids": tokens, "attention_mask": np.ones_like(tokens)},
        ),
    }
    study = directory / "study"
    for title, (model, data) in models.items():
        model.save_pretrained(directory / title)
        shape = {name: stack.shape[1:] for name, stack in data.items()}
        model_path = directory / f"{title}.onnx"
        calibwb.import_model(f"hf:{directory / title}", model_path, target="ort", shape=shape)
        data_path = directory / "data.npz"
        np.savez(data_path, allow_pickle=False, **data)
        calibwb.collect(
            model_path, data_path, study, samples=_SAMPLE_COUNT, holdout=_SAMPLE_COUNT, target="ort", overwrite=True
        )
        yield f"{title}, random weights", study


def measure_devices(source: Path) -> Results:
    study = source.with_name("timed")
    runs = {}
    for title, device in product(_JOBS, ("cpu", "cuda")):
        command, options = _JOBS[title]
        shutil.rmtree(study, ignore_errors=True)
        shutil.copytree(source, study, copy_function=os.link)
        cost = measure_function(command, study=study, device=device, **options)
        assert not cost["stopped"], cost
        runs[f"{title}, {device}"] = {"seconds": cost["job_seconds"], "sqnr": Study(study).load_run().record.error_db}
        print(source, title, device, runs[f"{title}, {device}"], flush=True)
    manifest = Study(source).manifest
    return {"samples": f"{manifest.samples} + {manifest.holdout}", "runs": runs}


def measure_case(case: Case) -> Results:
    results = {case.title: measure_devices(case.directory / "study")}
    for title, study in generate_random_studies(case.directory / "random"):
        results[title] = measure_devices(study)
    return results


def build_tables(results: Results) -> Tables:
    rows = [
        {"Model": model, "Samples": result["samples"]}
        | {column: f"{run['seconds']:.1f} s, {run['sqnr']:.1f} dB" for column, run in result["runs"].items()}
        for models in results.values()
        for model, result in models.items()
    ]
    return {"gpu": rows}
