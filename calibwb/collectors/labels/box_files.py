"""Read box annotations: YOLO text files, COCO JSON and Pascal VOC XML."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import yaml

from calibwb.common.errors import InputError, wrap_as_input_error
from calibwb.common.formatting import format_name_list

_YAML_SUFFIXES = (".yaml", ".yml")
# Ultralytics accepts normalized coordinates up to this far outside 0 to 1.
_YOLO_TOLERANCE = 0.01
_YOLO_FORMAT = "Each line is a class index, then centre x, centre y, width and height (or a polygon) from 0 to 1."
_FORMATS = "Give a directory of YOLO .txt or VOC .xml files, a YOLO data.yaml or a COCO .json file."


@dataclass(frozen=True)
class AnnotatedObject:
    """`box` is x1, y1, x2, y2. `category` is a class index (YOLO), a category id (COCO) or a name (VOC)."""

    box: tuple[float, float, float, float]
    category: int | str
    is_crowd: bool = False
    area: float | None = None

    def __post_init__(self) -> None:
        x1, y1, x2, y2 = self.box
        if not (all(map(math.isfinite, self.box)) and x2 >= x1 and y2 >= y1):
            raise ValueError(f"the box with corners {self.box} has a negative or non-finite size")


@dataclass(frozen=True)
class ImageAnnotation:
    """Boxes are fractions of the image if `is_normalized`, or else pixels of `declared_size` or of the image file."""

    objects: list[AnnotatedObject] = field(default_factory=list)
    is_normalized: bool = False
    declared_size: tuple[float, float] | None = None


@dataclass(frozen=True)
class Annotations:
    """One annotation for each image. `has_class_indices` is set if the categories are the model's class indices."""

    images: list[ImageAnnotation]
    category_names: dict[int | str, str]
    has_class_indices: bool = False


@contextmanager
def _report_malformed(context: str, advice: str) -> Iterator[None]:
    """Report a missing key, or a value of the wrong type, in a user's JSON or YAML document as InputError."""
    with wrap_as_input_error(context, advice):
        try:
            yield
        except KeyError as error:
            raise ValueError(f"the key {error} is missing") from error
        except (TypeError, AttributeError) as error:
            raise ValueError(f"a value has the wrong type ({error})") from error


def read_annotations(path: Path, images: Sequence[Path]) -> Annotations:
    """Return the annotations of `images` from the file or directory `path`."""
    if path.suffix.lower() == ".json" and path.is_file():
        return _read_coco(path, images)
    if path.suffix.lower() in _YAML_SUFFIXES and path.is_file():
        files = [_find_sibling_label(image) for image in images]
        _check_coverage(path, images, files)
        return _read_yolo(files, _read_yaml_names(path))
    if not path.is_dir():
        raise InputError(f"`labels={str(path)!r}` holds no box annotations. {_FORMATS}")
    text_files = _match_files(path, ".txt", images)
    xml_files = _match_files(path, ".xml", images)
    if any(text_files) and any(xml_files):
        raise InputError(f"{path} has both YOLO and VOC files for these images. Give a directory with one format.")
    _check_coverage(path, images, xml_files if any(xml_files) else text_files)
    if not any(xml_files):
        return _read_yolo(text_files, {})
    annotations = [_read_voc_file(file) if file else ImageAnnotation() for file in xml_files]
    names = sorted({str(item.category) for annotation in annotations for item in annotation.objects})
    return Annotations(annotations, {name: name for name in names})


def _count_common_directories(first: Path, second: Path) -> int:
    """Return the number of equal directory names at the end of the two files' paths."""
    pairs = zip(reversed(first.absolute().parent.parts), reversed(second.absolute().parent.parts), strict=False)
    return next((index for index, (left, right) in enumerate(pairs) if left != right), len(first.parts))


def _select_nearest(image: Path, candidates: Sequence[Path], source: Path) -> Path | None:
    """Return the one of `candidates`, which have the name of `image`, whose directories agree most with its own."""
    depths = [_count_common_directories(image, candidate) for candidate in candidates]
    if depths and depths.count(max(depths)) > 1:
        names = format_name_list(list(map(str, candidates)))
        raise InputError(f"{source} has several annotations for {image}: {names}. Give the labels of one split.")
    return candidates[depths.index(max(depths))] if depths else None


def _match_files(directory: Path, suffix: str, images: Sequence[Path]) -> list[Path | None]:
    files_by_stem = defaultdict(list)
    for path in sorted(directory.rglob("*")):
        if path.suffix.lower() == suffix:
            files_by_stem[path.stem].append(path)
    files = [_select_nearest(image, files_by_stem[image.stem], directory) for image in images]
    # An image without objects has no file, and must not take the one of its namesake in another directory.
    owners: dict[Path, list[Path]] = defaultdict(list)
    for image, file in zip(images, files, strict=True):
        if file and image not in owners[file]:
            owners[file].append(image)
    return [
        file if file and _select_nearest(file, owners[file], directory) == image else None
        for image, file in zip(images, files, strict=True)
    ]


def _find_sibling_label(image: Path) -> Path | None:
    """Follow Ultralytics: the last directory named "images" becomes "labels"."""
    parts = list(image.absolute().parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    file = Path(*parts).with_suffix(".txt")
    return file if file.is_file() else None


def _check_coverage(path: Path, images: Sequence[Path], files: Sequence[Path | None]) -> None:
    """An image without a file has no objects, but a whole directory of such images has lost its labels."""
    labelled_directories = {image.parent for image, file in zip(images, files, strict=True) if file}
    if image := next((image for image in images if image.parent not in labelled_directories), None):
        raise InputError(
            f"`labels={str(path)!r}` has no annotation for any image in {image.parent}, such as {image.stem}.txt or "
            f"{image.stem}.xml. {_FORMATS} An empty file marks an image without objects."
        )


def _read_yaml_names(path: Path) -> dict[int | str, str]:
    with _report_malformed(f"Cannot read the class names in {path}", "A YOLO data.yaml lists them under 'names'."):
        names = yaml.safe_load(path.read_bytes())["names"]
        pairs = enumerate(names) if isinstance(names, list) else names.items()
        return {int(index): str(name) for index, name in pairs}


def _read_yolo(files: Sequence[Path | None], names: dict[int | str, str]) -> Annotations:
    annotations = []
    for file in files:
        objects = []
        with wrap_as_input_error(f"Cannot read {file}", _YOLO_FORMAT):
            lines = file.read_text(encoding="utf-8-sig").splitlines() if file else []
            for line_number, line in enumerate(lines, start=1):
                if line.strip():
                    with wrap_as_input_error(f"{file}, line {line_number}", _YOLO_FORMAT):
                        objects.append(_parse_yolo_line(line, names))
        annotations.append(ImageAnnotation(objects, is_normalized=True))
    return Annotations(annotations, names, has_class_indices=True)


def _parse_yolo_line(line: str, names: dict[int | str, str]) -> AnnotatedObject:
    category, *values = map(float, line.split())
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"it has {len(values) + 1} values")
    if category < 0 or not category.is_integer() or (names and int(category) not in names):
        raise ValueError(f"{category:g} is not a class index")
    if min(values) < -_YOLO_TOLERANCE or max(values) > 1 + _YOLO_TOLERANCE:
        raise ValueError("its coordinates are not normalized")
    points = np.reshape(values, (-1, 2))
    if len(points) == 2:
        centre, size = points
        return AnnotatedObject((*(centre - size / 2).tolist(), *(centre + size / 2).tolist()), int(category))
    return AnnotatedObject((*points.min(axis=0).tolist(), *points.max(axis=0).tolist()), int(category))


def _read_voc_file(file: Path) -> ImageAnnotation:
    """VOC's evaluation ignores a "difficult" object, as COCO's does a crowd."""
    with wrap_as_input_error(f"Cannot read {file}", "Each VOC <object> has a <name> and a <bndbox> with 4 corners."):
        root = ElementTree.parse(file).getroot()
        if root.tag != "annotation":
            raise ValueError(f"its root is <{root.tag}>, not <annotation>")
        objects = []
        for element in root.findall("object"):
            x1, y1, x2, y2 = (float(_get_text(element, f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax"))
            is_difficult = element.findtext("difficult", "").strip() == "1"
            objects.append(AnnotatedObject((x1, y1, x2, y2), _get_text(element, "name"), is_difficult))
        width, height = (float(root.findtext(f"size/{tag}") or 0) for tag in ("width", "height"))
    return ImageAnnotation(objects, declared_size=(width, height) if width and height else None)


def _get_text(element: ElementTree.Element, tag: str) -> str:
    if text := element.findtext(tag, "").strip():
        return text
    raise ValueError(f"an <object> has no <{tag}>")


def _read_coco(path: Path, images: Sequence[Path]) -> Annotations:
    fix = "A COCO file has 'images', 'categories' and 'annotations', each with a 'bbox' of x, y, width and height."
    with _report_malformed(f"Cannot read {path} as COCO annotations", fix):
        document = json.loads(path.read_bytes())
        names: dict[int | str, str] = {int(item["id"]): str(item["name"]) for item in document["categories"]}
        by_id = {}
        by_file = {}
        files_by_stem = defaultdict(list)
        for item in document["images"]:
            file = Path(item["file_name"].replace("\\", "/"))
            if item["id"] in by_id:
                raise ValueError(f"the image id {item['id']} occurs twice")
            size = (float(item["width"]), float(item["height"])) if item.get("width") and item.get("height") else None
            by_id[item["id"]] = by_file[file] = ImageAnnotation(declared_size=size)
            files_by_stem[file.stem].append(file)
        for item in document["annotations"]:
            if item["image_id"] not in by_id or item["category_id"] not in names:
                raise ValueError(f"the annotation {item.get('id')} has an image_id or category_id that is not listed")
            x, y, width, height = map(float, item["bbox"])
            area = float(item["area"]) if item.get("area") else None
            box = (x, y, x + width, y + height)
            by_id[item["image_id"]].objects.append(
                AnnotatedObject(box, int(item["category_id"]), bool(item.get("iscrowd")), area)
            )
    annotations = []
    for image in images:
        listed_file = _select_nearest(image, files_by_stem[image.stem], path)
        if listed_file is None:
            raise InputError(
                f"{path} does not list the image {image}. Give the annotations of these images; with `eval_data`, "
                "only its images need them."
            )
        annotations.append(by_file[listed_file])
    return Annotations(annotations, names)
