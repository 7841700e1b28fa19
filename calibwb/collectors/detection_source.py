"""Set up a detection task: fit the decoder to the FP32 outputs, and attach the box labels."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from calibwb.collectors.config import CollectConfig
from calibwb.collectors.dataset import DataSource, IndexedDataset, InvalidSampleError, RawSource
from calibwb.collectors.labels.box_classes import map_categories
from calibwb.collectors.labels.box_files import read_annotations
from calibwb.collectors.labels.box_labels import attach_boxes
from calibwb.collectors.preprocessing import image_decoding
from calibwb.collectors.preprocessing.image import ImageGeometry
from calibwb.collectors.preprocessing.pipeline import SamplePreprocessor
from calibwb.collectors.source_model import SourceModel
from calibwb.common.errors import InputError, make_unknown_name_error
from calibwb.common.formatting import format_name_list, format_shape
from calibwb.common.hashing import hash_path
from calibwb.common.plugins import load_user_function
from calibwb.graph.ir import Arrays
from calibwb.metrics.detection.boxes import CLASS, SCORE, compute_iou
from calibwb.metrics.detection.decoders import DECODERS, DecoderContext, DecoderMismatchError, Size
from calibwb.metrics.detection.matching import LABEL_CLASS
from calibwb.metrics.detection.spec import (
    CONFIDENT_SCORE,
    DEFAULT_NMS_IOU,
    DEFAULT_SCORE_THRESHOLD,
    DetectionSpec,
    split_images,
)
from calibwb.metrics.tasks import TaskSpec
from calibwb.samples.sample_store import Sample

logger = logging.getLogger(__name__)

_DECODER_SAMPLE_COUNT = 8
_LABEL_SAMPLE_COUNT = 32
_MAX_NORMALIZED_COORDINATE = 4
_MIN_CHECKED_OBJECTS = 10
_MIN_LOCATED_FRACTION = 0.05
_MIN_CLASS_AGREEMENT = 0.5


def is_detection(settings: CollectConfig) -> bool:
    """Return whether `settings` select the detection task. Raise InputError if they contradict each other."""
    if settings.task == "detection" or (settings.decoder and settings.task is None):
        return True
    if settings.decoder or settings.score_threshold is not None or settings.nms_iou is not None:
        raise InputError("`decoder`, `score_threshold` and `nms_iou` apply only to `task='detection'`. Set it.")
    return False


def open_detection_source(
    raw_sources: Sequence[RawSource], model: SourceModel, preprocessor: SamplePreprocessor
) -> DataSource:
    """Return the calibration and, if there are two `raw_sources`, held-out images. The last of them is labelled."""
    settings = preprocessor.settings
    datasets = [_remove_labels(raw_source.dataset) for raw_source in raw_sources]
    images = [outputs for _, outputs in islice(_run_images(model, datasets[0]), _DECODER_SAMPLE_COUNT)]
    if not images:
        raise InputError("No usable image was found. Check `data`.")
    spec, class_count = _fit_decoder(model, settings, images)
    spec = spec.replace(class_names=settings.classes)
    if settings.labels:
        path, files = _get_label_path_and_images(settings, raw_sources[-1])
        annotations = read_annotations(path, files)
        if not any(image.objects for image in annotations.images):
            raise InputError(f"{path} has no object in any of these images. Give their annotations, or omit `labels`.")
        class_indices, class_names = map_categories(annotations, class_count, settings.classes, path)
        spec = spec.replace(class_names=class_names)
        geometry = _get_geometry(model, preprocessor)
        datasets[-1] = attach_boxes(datasets[-1], files, annotations, class_indices, geometry)
        _check_labels(model, spec, datasets[-1], path)
    output = next(name for name in model.graph.outputs if name in spec.roles.values())
    return DataSource(
        datasets[0],
        datasets[1] if len(datasets) > 1 else None,
        TaskSpec(kind="detection", output=output, has_truth=bool(settings.labels), detection=spec),
        datasets[-1].preprocessing | datasets[0].preprocessing,
        [item for dataset in datasets for item in dataset.findings],
        model,
    )


def _remove_labels(dataset: IndexedDataset) -> IndexedDataset:
    """A directory's name or a class label says nothing about boxes."""
    return replace(dataset, load=lambda index: replace(dataset.load(index), class_name=None, truth=None))


def _run_images(model: SourceModel, dataset: IndexedDataset) -> Iterator[tuple[Sample, Arrays]]:
    """Yield the usable images in a fixed shuffled order, each with its FP32 outputs."""
    for index in np.random.default_rng(0).permutation(dataset.count):
        with suppress(InvalidSampleError):
            sample = dataset.load(int(index))
            inputs = {name: np.resize(array, model.shapes[name]) for name, array in sample.inputs.items()}
            outputs = model.run(inputs)
            if model.batch_size > 1 and any(array.shape[:1] != (model.batch_size,) for array in outputs.values()):
                raise InputError("An output has no batch axis. Export the detector with a batch size of 1.")
            yield sample, split_images(outputs, model.batch_size)[0]


def _fit_decoder(model: SourceModel, settings: CollectConfig, images: list[Arrays]) -> tuple[DetectionSpec, int | None]:
    """Return the decoder's settings, and the model's number of classes if its outputs show it."""
    name = settings.decoder or ""
    input_size = ImageGeometry.from_shape(model.primary_input, model.shapes[model.primary_input], "stretch", 1).size
    score_threshold = DEFAULT_SCORE_THRESHOLD if settings.score_threshold is None else settings.score_threshold
    spec = DetectionSpec(
        decoder=name,
        input_size=input_size,
        batch_size=model.batch_size,
        score_threshold=score_threshold,
        nms_iou=settings.nms_iou,
    )
    if ".py" in name:
        load_user_function(name)
        file, _, function = name.rpartition(":")
        spec = spec.replace(
            decoder=f"{Path(file).absolute()}:{function}",
            decoder_sha256=hash_path(Path(file)),
            roles={output: output for output in images[0]},
        )
        spec.decode_image(images[0])
        return spec, None
    if not name:
        raise InputError(f"`task='detection'` needs `decoder`. {_describe_fitting_decoders(images, input_size)}")
    if name not in DECODERS:
        raise make_unknown_name_error("decoder", name, DECODERS)
    decoder = DECODERS[name]
    try:
        roles = decoder.find_roles(images, input_size)
    except DecoderMismatchError as error:
        raise InputError(
            f"`decoder={name!r}` requires {error}. {_describe_fitting_decoders(images, input_size)}"
        ) from error
    candidates = [decoder.decode(outputs, DecoderContext(input_size, roles)) for outputs in images]
    coordinates = np.concatenate([item.boxes[item.scores > 0].ravel() for item in candidates])
    is_normalized = bool(coordinates.size and np.quantile(np.abs(coordinates), 0.9) <= _MAX_NORMALIZED_COORDINATE)
    logger.info("The decoder %s reads %s; its boxes are normalized: %s", name, roles, is_normalized)
    nms_iou = settings.nms_iou or (DEFAULT_NMS_IOU if decoder.needs_nms else None)
    return spec.replace(roles=roles, is_normalized=is_normalized, nms_iou=nms_iou), candidates[0].class_count


def _describe_fitting_decoders(images: list[Arrays], input_size: Size) -> str:
    names = []
    for name, decoder in DECODERS.items():
        with suppress(DecoderMismatchError):
            decoder.find_roles(images, input_size)
            names.append(name)
    outputs = format_name_list([f"'{name}' {format_shape(array.shape)}" for name, array in images[0].items()])
    fit = f"fit {' or '.join(names)}" if names else f"fit none of {', '.join(DECODERS)}"
    return f"The model's outputs, {outputs}, {fit}. For another format, give `decoder='file.py:function'`."


def _get_label_path_and_images(settings: CollectConfig, raw_source: RawSource) -> tuple[Path, Sequence[Path]]:
    if not settings.labels_file:
        raise InputError(f"`labels={settings.labels!r}` does not exist. Give YOLO, COCO or VOC annotations.")
    files = raw_source.files
    if not files or any(file.suffix.lower() not in image_decoding.SUFFIXES for file in files):
        raise InputError("Box annotations refer to image files by name. Give a directory or a list of image files.")
    return settings.labels_file, files


def _get_geometry(model: SourceModel, preprocessor: SamplePreprocessor) -> ImageGeometry:
    settings = preprocessor.settings
    if not preprocessor.transform or settings.preset or settings.preprocessor:
        return SamplePreprocessor(model, settings, None).get_image_geometry()
    if not settings.resize:
        raise InputError("The boxes must follow the image through your `transform`. Say how it resizes with `resize`.")
    return ImageGeometry.from_shape(model.primary_input, model.shapes[model.primary_input], settings.resize, 1)


def _check_labels(model: SourceModel, spec: DetectionSpec, dataset: IndexedDataset, path: Path) -> None:
    """Raise InputError if FP32's detections miss nearly every labelled box, or give most of them another class."""
    object_count = 0
    located_count = 0
    class_pairs = []
    for sample, outputs in islice(_run_images(model, dataset), _LABEL_SAMPLE_COUNT):
        assert sample.truth is not None
        objects = sample.truth[sample.truth[:, LABEL_CLASS] >= 0]
        detections = spec.decode_image(outputs)
        object_count += len(objects)
        for label, overlaps in zip(objects, compute_iou(objects, detections), strict=True):
            nearby = detections[overlaps >= 0.5]
            located_count += bool(len(nearby))
            confident_classes = nearby[nearby[:, SCORE] >= CONFIDENT_SCORE, CLASS]
            if len(confident_classes):
                expected = label[LABEL_CLASS]
                class_pairs.append((expected, expected if expected in confident_classes else confident_classes[0]))
    if object_count >= _MIN_CHECKED_OBJECTS and located_count < _MIN_LOCATED_FRACTION * object_count:
        raise InputError(
            f"The FP32 model locates {located_count} of {object_count} objects in a sample of {path}. Check `decoder`, "
            "the preprocessing (`preset`, `resize`), and that the labels belong to these images."
        )
    different = [(int(expected), int(actual)) for expected, actual in class_pairs if expected != actual]
    if len(class_pairs) >= _MIN_CHECKED_OBJECTS and len(different) > (1 - _MIN_CLASS_AGREEMENT) * len(class_pairs):
        expected_index, actual_index = max(different, key=different.count)
        raise InputError(
            f"The FP32 model gives {len(different)} of {len(class_pairs)} located objects another class than {path} "
            f"does, most often index {actual_index} for {expected_index}. Number the classes from 0 as the model does, "
            "or list its class names in order with `classes`."
        )
