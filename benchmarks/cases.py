"""The benchmark models and data, prepared once as files that calibwb and every peer read."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

ROOT = Path(__file__).parents[1]
WORK_DIRECTORY = Path(os.environ.get("CALIBWB_BENCHMARK_WORK", ROOT / ".benchmarks"))
DATA_DIRECTORY = Path(os.environ.get("CALIBWB_BENCHMARK_DATA", ROOT.parent / "shared" / "data"))

# A JSON object of results, and Markdown table rows by the name of their marker in docs/benchmarks.md.
Results = dict[str, Any]
Tables = dict[str, list[dict[str, Any]]]


@dataclass(frozen=True)
class Case:
    """One model with its data.

    `source` is a hub name, or an ONNX file in the data directory.
    `debug_count` is the number of held-out samples for the peers' debugging tools, which store every tensor of each.
    """

    title: str
    source: str
    data: str
    samples: int
    holdout: int
    debug_count: int
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def directory(self) -> Path:
        return WORK_DIRECTORY / self.title.lower().replace(" ", "-")

    @property
    def model(self) -> Path:
        return self.directory / "model.onnx"

    @property
    def collect_settings(self) -> dict[str, Any]:
        return {"samples": self.samples, "holdout": self.holdout, "target": "ort"} | self.settings

    def prepare_files(self) -> Self:
        """Write the ONNX file, a study, and the study's samples as .npz files, unless they exist."""
        import calibwb
        from calibwb.study.storage import Study

        self.directory.mkdir(parents=True, exist_ok=True)
        if not self.model.exists() and self.source.endswith(".onnx"):
            shutil.copyfile(DATA_DIRECTORY / self.source, self.model)
        if not self.model.exists():
            calibwb.import_model(f"hf:{self.source}", self.model, target="ort")
        if not (self.directory / "debugged.npz").exists():
            study_path = self.directory / "study"
            calibwb.collect(self.model, DATA_DIRECTORY / self.data, study_path, overwrite=True, **self.collect_settings)
            study = Study(study_path)
            splits = {
                "calibration": (study.calibration, self.samples),
                "holdout": (study.holdout, self.holdout),
                "debugged": (study.holdout, self.debug_count),
            }
            for name, (samples, count) in splits.items():
                np.savez(self.directory / f"{name}.npz", allow_pickle=False, **samples.load(range(count)).inputs)
        return self

    def copy_study(self, name: str) -> Path:
        """Return a copy of the study, which has no runs or cached statistics."""
        shutil.rmtree(self.directory / name, ignore_errors=True)
        return shutil.copytree(self.directory / "study", self.directory / name, copy_function=os.link)


_SERIES = "timeseries/ETTh1.csv"
_DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_IMAGE_SETTINGS = {"preset": "imagenet", "labels": str(DATA_DIRECTORY / "image_labels.csv")}
_SST2_SETTINGS = {"tokenizer": _DISTILBERT, "eval_data": DATA_DIRECTORY / "text" / "sst2_dev.tsv"}
DEVELOPMENT_CASES = {
    "ttm": Case("TTM-R2", "ibm-granite/granite-timeseries-ttm-r2", _SERIES, 512, 512, 512),
    "chronos": Case("Chronos-Bolt Tiny", "amazon/chronos-bolt-tiny", _SERIES, 256, 256, 256),
    "resnet": Case("ResNet-50", "microsoft/resnet-50", "images", 64, 200, 56, _IMAGE_SETTINGS),
    "distilbert": Case("DistilBERT", _DISTILBERT, "text/sst2_train.tsv", 128, 256, 40, _SST2_SETTINGS),
}
# No optimization was made for the speed of these models.
UNSEEN_CASES = {
    "minilm": Case(
        "MiniLM-L6", _MINILM, "text/sst2_dev.tsv", 128, 128, 96, {"tokenizer": _MINILM, "task": "embedding"}
    ),
    "dinov2": Case(
        "DINOv2 Small", "facebook/dinov2-small", "images", 64, 200, 16, {"preset": "imagenet", "task": "embedding"}
    ),
}
CASES = DEVELOPMENT_CASES | UNSEEN_CASES
_YOLOX_SETTINGS = {
    "preset": "yolox",
    "task": "detection",
    "decoder": "yolox",
    "eval_data": DATA_DIRECTORY / "detection" / "images" / "val2017",
    "labels": DATA_DIRECTORY / "detection" / "labels" / "val2017",
}
_PPOCR_SETTINGS = {"preset": "symmetric", "color": "bgr", "shape": {"x": [1, 3, 48, 192]}}
_WHISPER = "openai/whisper-tiny"
_WHISPER_SETTINGS = {"preprocessor": _WHISPER, "task": "transcription"}
# Models that lose much at W8A8. The speech set has only 48 clips.
RECOVERY_CASES = {
    "ultraface": Case("UltraFace", "onnx/ultraface_rfb_320.onnx", "images", 64, 64, 1, {"mean": 127, "std": 128}),
    "deeplab": Case("DeepLab v3", "onnx/deeplab_v3_nhwc.onnx", "images", 64, 64, 1, {"preset": "symmetric"}),
    "ppocr": Case("PP-OCR cls", "onnx/ppocr_mobile_v2_cls.onnx", "images", 64, 200, 1, _PPOCR_SETTINGS),
    "squeezenet": Case(
        "SqueezeNet", "onnx/squeezenet_fp16.onnx", "images", 64, 200, 1, _IMAGE_SETTINGS | {"preset": "caffe"}
    ),
    "yolox": Case("YOLOX-nano", "onnx/yolox_nano.onnx", "detection/images/train2017", 64, 128, 24, _YOLOX_SETTINGS),
    "whisper": Case("Whisper Tiny", _WHISPER, "speech", 24, 24, 1, _WHISPER_SETTINGS),
}
TIMESFM = Case("TimesFM 2.5", "google/timesfm-2.5-200m-transformers", _SERIES, 64, 64, 1, {"target": "aries"})
