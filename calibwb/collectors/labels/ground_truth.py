"""Number class names, and read ground truth that is stored apart from the data: a table, an array or masks."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from calibwb.collectors.config import CollectConfig
from calibwb.collectors.dataset import IndexedDataset
from calibwb.collectors.preprocessing.pipeline import LABEL_NAMES, SamplePreprocessor
from calibwb.collectors.source_model import SourceModel
from calibwb.collectors.sources.numpy_files import SUFFIXES, open_arrays
from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.formatting import format_name_list, format_shape
from calibwb.metrics.tasks import DEFINITIONS
from calibwb.samples.sample_store import Sample

_IGNORED_PIXEL = 255
_EMBEDDING_WORDS = ("embed", "hidden", "feature", "pool")
_MISSING_NAMES = frozenset({"", "nan", "na", "n/a", "#n/a", "null", "none", "?", "-"})
_BOOLEAN_VALUES = {"false": 0.0, "true": 1.0}
_QUOTES = "\"'`\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb"
_WORD_SEPARATOR = re.compile(r"(?<=[^\W\d])[-\u2010-\u2014](?=[^\W\d])|[\s_]+")


def normalize_class_name(name: object) -> str:
    """Remove differences of Unicode form, case, word separators, enclosing quotes and trailing punctuation.

    Signs and symbols are significant: "C" and "C++" remain distinct, as do "1" and "-1".
    """
    text = unicodedata.normalize("NFKC", _to_text(name)).casefold().replace("\u2212", "-").replace("\u2019", "'")
    text = "".join(character for character in text if unicodedata.category(character) != "Cf")
    stripped = _WORD_SEPARATOR.sub(" ", text).lstrip(f" ,;{_QUOTES}").rstrip(f" .,;:!?\u3002{_QUOTES}")
    return stripped or text.strip()


@dataclass(frozen=True)
class ClassIndex:
    """The mapping from labels to class indices. One instance encodes both `data` and `eval_data`.

    `names` lists the classes in the order of the model's output. If it is empty, labels are their own values.
    """

    names: tuple[str, ...] = ()

    @classmethod
    def from_labels(
        cls, labels: Iterable[object], source: str, class_count: int | None = None, classes: Sequence[str] = ()
    ) -> Self:
        """Number the distinct `labels` alphabetically, unless they are numbers or `classes` gives the order.

        `class_count` is the model's number of classes, if known. Names that are not that many have no defined
        order and raise InputError, which names `source`.
        """
        if classes:
            if class_count not in (None, len(classes)):
                raise InputError(
                    f"`classes` lists {len(classes)} names, but the model has {class_count} classes. List all of them."
                )
            return cls(tuple(classes))
        # The shortest spelling of each class, which has the least stray punctuation, represents it.
        by_length = sorted({_to_text(label) for label in labels}, key=lambda text: (-len(text), text))
        spellings = {normalize_class_name(text): text for text in by_length}
        present = {key: text for key, text in spellings.items() if key not in _MISSING_NAMES}
        numbers = {_parse_number(key) for key in present}
        if None not in numbers:
            values = sorted(number for number in numbers if number is not None)
            is_renumbered = len(values) == class_count and values != list(range(len(values)))
            if is_renumbered and all(value.is_integer() for value in values):
                return cls(tuple(str(int(value)) for value in values))
            return cls()
        if "none" in spellings and len(present) + 1 == class_count:
            present["none"] = spellings["none"]
        names = sorted(present.values(), key=str.casefold)
        if class_count not in (None, len(names)):
            raise InputError(
                f"{source} has {len(names)} class names ({format_name_list(names, 8)}), but the model has "
                f"{class_count} "
                "classes. Correct the labels, or list the classes in the model's order with `classes`."
            )
        return cls(tuple(names))

    def encode(self, labels: Iterable[object], source: str) -> np.ndarray:
        """Return the float32 class index or value of each label, and NaN for a missing one."""
        texts = [_to_text(label) for label in labels]
        values = {text: self._encode_label(text, source) for text in dict.fromkeys(texts)}
        with np.errstate(over="ignore"):
            return np.array([values[text] for text in texts], np.float32)

    @cached_property
    def _indices(self) -> dict[str | float, int]:
        """Indices by exact name, and by normalized name or numeric value where only one class has it."""
        candidates: dict[str | float, list[int]] = {}
        for index, name in enumerate(self.names):
            candidates.setdefault(_get_lookup_key(name), []).append(index)
        unambiguous = {key: indices[0] for key, indices in candidates.items() if len(indices) == 1}
        return unambiguous | {_to_text(name): index for index, name in enumerate(self.names)}

    def _encode_label(self, text: str, source: str) -> float:
        key = _get_lookup_key(text)
        index = self._indices.get(text, self._indices.get(key))
        if index is not None:
            return index
        if key in _MISSING_NAMES:
            return np.nan
        if not self.names and isinstance(key, float):
            return key
        expected = (
            f"one of the classes {format_name_list(self.names, 8)}" if self.names else "a number, as the others are"
        )
        raise InputError(
            f"{source}: the label '{text[:80]}' is not {expected}. "
            "Correct it, or list the classes in the model's order with `classes`."
        )


def _to_text(label: object) -> str:
    return "" if label is None else unicodedata.normalize("NFC", str(label)).strip()


def _parse_number(key: str) -> float | None:
    try:
        return float(key)
    except ValueError:
        return _BOOLEAN_VALUES.get(key)


def _get_lookup_key(label: str) -> str | float:
    key = normalize_class_name(label)
    number = None if key in _MISSING_NAMES else _parse_number(key)
    return key if number is None else number


def get_class_count(model: SourceModel, settings: CollectConfig) -> int | None:
    """Return the number of classes that the model scores, or None if its outputs do not show it."""
    if not model.is_static or (settings.task and not DEFINITIONS[settings.task].predicts_classes):
        return None
    graph = model.graph
    counts = set()
    for name in graph.outputs:
        shape = graph.types[name].shape
        if shape is None or not graph.is_float(name) or any(word in name.lower() for word in _EMBEDDING_WORDS):
            continue
        item_shape = shape[1:] if model.batch_size > 1 else shape
        if sum(size > 1 for size in item_shape) <= 1:
            # One score separates two classes.
            counts.add(max(*item_shape, 1, 2))
    return counts.pop() if len(counts) == 1 else None


def attach_truths(dataset: IndexedDataset, truths: np.ndarray) -> IndexedDataset:
    """Return `dataset` with one of `truths` for each of its items."""

    def load_sample(index: int) -> Sample:
        return replace(dataset.load(index), truth=np.array(truths[index], np.float32))

    return replace(dataset, load=load_sample, strata=truths.__getitem__ if truths.ndim == 1 else dataset.strata)


def attach_label_file(
    dataset: IndexedDataset,
    path: Path,
    files: Sequence[Path] | None,
    preprocessor: SamplePreprocessor,
    temp_directory: Path,
) -> IndexedDataset:
    """Return `dataset` with the truths in `path`. Where the items are `files`, a table or masks match them by name."""
    if path.is_dir():
        if not files:
            raise InputError(
                f"`labels={str(path)!r}` is a directory of masks, which need image files. Give a table or .npy."
            )
        return _attach_masks(dataset, path, files, preprocessor)
    if path.suffix.lower() in SUFFIXES:
        truths = _read_label_array(path, temp_directory)
    else:
        from calibwb.collectors.labels.label_tables import read_label_table

        names = read_label_table(path, dataset.count, files, temp_directory)
        class_count = get_class_count(preprocessor.model, preprocessor.settings)
        class_index = ClassIndex.from_labels(names, str(path), class_count, preprocessor.settings.classes)
        truths = class_index.encode(names, str(path))
        dataset.resolved_settings["classes"] = list(class_index.names)
    if truths.shape[:1] != (dataset.count,) or truths.dtype.kind not in "fiub":
        raise InputError(
            f"{path} holds {truths.dtype} labels of shape {format_shape(truths.shape)}. "
            f"Give one numeric label for each of the {dataset.count:,} samples."
        )
    return attach_truths(dataset, truths)


def _read_label_array(path: Path, temp_directory: Path) -> np.ndarray:
    arrays = open_arrays(path, temp_directory)
    names = [name for name in LABEL_NAMES if name in arrays] or list(arrays)
    if len(names) != 1:
        raise InputError(
            f"{path} holds the arrays {format_name_list(list(arrays))}. Save the labels alone, or as 'label'."
        )
    return arrays[names[0]]


def _attach_masks(
    dataset: IndexedDataset, directory: Path, files: Sequence[Path], preprocessor: SamplePreprocessor
) -> IndexedDataset:
    def load_sample(index: int) -> Sample:
        sample = dataset.load(index)
        path = directory / f"{files[index].stem}.png"
        geometry = preprocessor.get_image_geometry()
        with wrap_as_input_error(f"Cannot read the mask {path}", "Give one PNG of class indices for each image."):
            mask = Image.fromarray(np.asarray(Image.open(path)))
            resized = geometry.resize_image(mask, Image.Resampling.NEAREST, _IGNORED_PIXEL)
        return replace(sample, truth=np.asarray(resized, np.float32))

    return replace(dataset, load=load_sample)
