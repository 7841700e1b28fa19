"""Attach box annotations to images, in pixels of the model's input."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from calibwb.collectors.dataset import IndexedDataset
from calibwb.collectors.labels.box_files import Annotations, ImageAnnotation
from calibwb.collectors.preprocessing.image import ImageGeometry
from calibwb.collectors.preprocessing.image_decoding import read_upright_size
from calibwb.common.errors import InputError
from calibwb.metrics.detection.boxes import compute_areas
from calibwb.metrics.detection.matching import LABEL_AREA_SCALE, LABEL_CLASS, LABEL_IS_CROWD, LABEL_SIZE
from calibwb.samples.sample_store import Sample

_MAX_ASPECT_RATIO_ERROR = 0.02


def attach_boxes(
    dataset: IndexedDataset,
    files: Sequence[Path],
    annotations: Annotations,
    class_indices: dict[int | str, int],
    geometry: ImageGeometry,
) -> IndexedDataset:
    """Return `dataset` with label rows as each image's truth. All are padded to one length, so that they stack."""
    row_count = max(max(len(image.objects) for image in annotations.images), 1)

    def load_sample(index: int) -> Sample:
        sample = dataset.load(index)
        rows = _create_rows(files[index], annotations.images[index], class_indices, geometry, row_count)
        return replace(sample, truth=rows)

    return replace(dataset, load=load_sample)


def _create_rows(
    file: Path, annotation: ImageAnnotation, class_indices: dict[int | str, int], geometry: ImageGeometry, count: int
) -> np.ndarray:
    width, height = read_upright_size(file)
    label_width, label_height = annotation.declared_size or (width, height)
    if abs(label_width * height / (label_height * width) - 1) > _MAX_ASPECT_RATIO_ERROR + 1 / min(width, height):
        raise InputError(
            f"{file} is {width}x{height}, but its annotation is for an image of {label_width:g}x{label_height:g}. "
            "Give the images that were annotated."
        )
    objects = annotation.objects
    label_size = np.tile([label_width, label_height], 2)
    fractions = np.array([item.box for item in objects], np.float64).reshape(-1, 4)
    if not annotation.is_normalized:
        fractions /= label_size
    if (fractions[:, :2] > 1).any() or (fractions[:, 2:] < 0).any():
        raise InputError(
            f"An annotated box of {file} lies outside its {label_width:g}x{label_height:g} pixels. "
            "Give the images that were annotated, or correct the box."
        )
    left, top, right, bottom = geometry.locate_image((width, height))
    boxes = fractions * np.tile([right - left, bottom - top], 2) + np.tile([left, top], 2)
    box_areas = compute_areas(fractions * label_size)
    rows = np.zeros((count, LABEL_SIZE), np.float32)
    rows[:, LABEL_CLASS] = -1
    rows[:, LABEL_AREA_SCALE] = label_width * label_height / ((right - left) * (bottom - top))
    for row, item, box, box_area in zip(rows, objects, boxes, box_areas, strict=False):
        visible_box = box.clip(0, np.tile(geometry.size, 2)) if geometry.resize == "crop" else box
        row[:LABEL_AREA_SCALE] = [*visible_box, class_indices[item.category], item.is_crowd, item.area or box_area]
        if compute_areas(visible_box[None])[0] < compute_areas(box[None])[0] / 2:
            # The crop removed most of the object, so it counts neither as found nor as missed.
            row[LABEL_IS_CROWD] = 1
    return rows
