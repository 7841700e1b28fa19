"""Box annotations in each format, and their mapping to the model's input."""

import json

import numpy as np
import pytest
from PIL import Image

from calibwb.collectors.dataset import IndexedDataset
from calibwb.collectors.labels.box_classes import map_categories
from calibwb.collectors.labels.box_files import read_annotations
from calibwb.collectors.labels.box_labels import attach_boxes
from calibwb.collectors.preprocessing.image import ImageGeometry
from calibwb.common.errors import InputError
from calibwb.samples.sample_store import Sample

YOLO_LINE = "16 0.45 0.5 0.2 0.4"
VOC_OBJECT = "<object><name>dog</name><bndbox><xmin>70</xmin><ymin>30</ymin><xmax>110</xmax><ymax>70</ymax></bndbox>"
VOC_TEXT = f"<annotation>{VOC_OBJECT}</object></annotation>"


def create_coco_text(width=200, height=100, **changes):
    annotation = {"id": 1, "image_id": 7, "category_id": 18, "bbox": [70, 30, 40, 40]} | changes
    images = [{"id": 7, "file_name": "a.png", "width": width, "height": height}, {"id": 9, "file_name": "b.png"}]
    return json.dumps({"images": images, "annotations": [annotation], "categories": [{"id": 18, "name": "dog"}]})


@pytest.fixture
def images(tmp_path):
    """a.png has a white box on black. b.png has no object."""
    (tmp_path / "images").mkdir()
    (tmp_path / "labels").mkdir()
    image = Image.new("L", (200, 100))
    image.save(tmp_path / "images" / "b.png")
    image.paste(255, (70, 30, 110, 70))
    image.save(tmp_path / "images" / "a.png")
    return sorted((tmp_path / "images").iterdir())


def load_labels(images, file_name, text, resize="stretch", class_count=80, classes=()):
    directory = images[0].parents[1] / "labels"
    (directory / file_name).write_text(text)
    path = directory if file_name.endswith((".txt", ".xml")) else directory / file_name
    annotations = read_annotations(path, images)
    class_indices, _ = map_categories(annotations, class_count, classes, path)
    geometry = ImageGeometry.from_shape("x", (1, 1, 64, 96), resize, 0.9)
    dataset = attach_boxes(IndexedDataset(2, lambda _: Sample({}, "")), images, annotations, class_indices, geometry)
    return [dataset.load(index).truth for index in range(2)], geometry


@pytest.mark.parametrize("resize", ["stretch", "crop", "letterbox", "letterbox-corner"])
@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("a.txt", YOLO_LINE),
        ("a.txt", "16 0.35 0.3 0.55 0.3 0.5 0.7"),
        ("a.xml", VOC_TEXT),
        ("coco.json", create_coco_text()),
        ("coco.json", create_coco_text(400, 200, bbox=[140, 60, 80, 80], area=1600)),
    ],
    ids=["yolo", "polygon", "voc", "coco", "coco-larger-original"],
)
def test_box_follows_the_pixels(images, file_name, text, resize):
    (labelled, empty), geometry = load_labels(images, file_name, text, resize)
    pixels = np.asarray(geometry.resize_image(Image.open(images[0]), Image.Resampling.BILINEAR, 0))
    rows, columns = np.nonzero(pixels > 127)
    np.testing.assert_allclose(
        labelled[0, :4], [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=0.6
    )
    assert labelled[0, 4:7] == pytest.approx([16, 0, 1600])
    assert (empty[:, 4] == -1).all()


def test_data_yaml_finds_labels_and_classes_reorder_them(images):
    (images[0].parents[1] / "labels" / "a.txt").write_text("1 0.45 0.5 0.2 0.4")
    (labelled, _), _ = load_labels(images, "data.yaml", "names: [cat, dog]", class_count=2, classes=["dog", "cat"])
    assert labelled[0, 4] == 0


def test_crowd_and_category_id_as_class_index(images):
    (labelled, _), _ = load_labels(images, "coco.json", create_coco_text(iscrowd=1), class_count=91)
    assert labelled[0, 4:6].tolist() == [18, 1]


@pytest.mark.parametrize(
    ("file_name", "text", "expected"),
    [
        ("a.txt", "16 90 50 40 40", "line 1: its coordinates are not normalized"),
        ("a.txt", "\n16 0.5 0.5 0.2", "line 2: it has 4 values"),
        ("a.txt", "16 0.5 nan 0.2 0.2", "non-finite"),
        ("a.txt", "80 0.5 0.5 0.2 0.2", "class index 80, but the model has 80"),
        ("other.txt", YOLO_LINE, "no annotation for any image"),
        ("a.xml", VOC_TEXT.replace("dog", "otter"), r"1 classes \(otter\), but the model has 80"),
        ("a.xml", VOC_TEXT.replace("xmax", "right"), "no <bndbox/xmax>"),
        ("a.xml", VOC_TEXT[:-4], "Cannot read"),
        ("coco.json", "[]", "wrong type"),
        ("coco.json", "{}", "'categories' is missing"),
        ("coco.json", create_coco_text(category_id=3), "not listed"),
        ("coco.json", create_coco_text(bbox=[300, 0, 9, 9]), "lies outside"),
        ("coco.json", create_coco_text(100, 200), "is for an image of 100x200"),
        ("coco.json", create_coco_text().replace("b.png", "c.png"), "does not list the image"),
        ("labels.csv", "", "holds no box annotations"),
    ],
)
def test_bad_labels_are_refused_with_the_cause(images, file_name, text, expected):
    with pytest.raises(InputError, match=expected):
        load_labels(images, file_name, text)
