"""Map the categories of box annotations to a detector's class indices."""

from collections.abc import Sequence
from pathlib import Path

from calibwb.collectors.labels.box_files import Annotations
from calibwb.collectors.labels.ground_truth import normalize_class_name
from calibwb.common.errors import InputError
from calibwb.common.formatting import format_name_list

_COCO_NAMES = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,stop sign,parking meter,"
    "bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,umbrella,handbag,tie,suitcase,frisbee,"
    "skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,wine glass,"
    "cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,"
    "potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,"
    "refrigerator,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"
)
_VOC_NAMES = (
    "aeroplane,bicycle,bird,boat,bottle,bus,car,cat,chair,cow,diningtable,dog,horse,motorbike,person,pottedplant,"
    "sheep,sofa,train,tvmonitor"
)
_COCO_UNUSED_IDS = (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
_COCO_ID_COUNT = 91


def _list_standard_orders() -> list[list[str]]:
    """Return the class names of COCO by index, of VOC, and of COCO by category id, as DETR predicts them."""
    names = iter(_COCO_NAMES.split(","))
    by_id = [str(index) if index in _COCO_UNUSED_IDS else next(names) for index in range(_COCO_ID_COUNT)]
    return [_COCO_NAMES.split(","), _VOC_NAMES.split(","), by_id]


def map_categories(
    annotations: Annotations, class_count: int | None, classes: Sequence[str], path: Path
) -> tuple[dict[int | str, int], list[str]]:
    """Return the class index of each category that has objects, and the names of the model's classes if known.

    `class_count` is the model's, if its outputs show it. `classes` is the user's list of names.
    """
    used = {item.category for image in annotations.images for item in image.objects}
    names = annotations.category_names
    if classes and class_count not in (None, len(classes)):
        raise InputError(f"`classes` lists {len(classes)} names, but the model has {class_count} classes. List all.")
    if annotations.has_class_indices and not (classes and names):
        return _map_indices(used, names, class_count, classes, path)
    if classes:
        if (mapping := _map_by_name(used, names, classes)) is not None:
            return mapping, list(classes)
        unknown = sorted(names[category] for category in used if _map_by_name({category}, names, classes) is None)
        raise InputError(f"{path} has the classes {format_name_list(unknown)}, which `classes` lacks. Correct one.")
    categories = sorted(names)
    if len(categories) - 1 == class_count and categories[0] not in used:
        # The first category is a background class, or the supercategory that Roboflow adds.
        categories = categories[1:]
    has_ids = all(isinstance(category, int) for category in categories)
    if not (has_ids and len(categories) == class_count):
        for order in _list_standard_orders():
            # Without a class count, a few names such as "car" and "person" do not imply a standard data set.
            is_plausible = class_count == len(order) if class_count else len(categories) > len(order) / 2
            if is_plausible and (mapping := _map_by_name(used, names, order)) is not None:
                return mapping, order
    if class_count not in (None, len(categories)):
        raise InputError(
            f"{path} has {len(categories)} classes ({format_name_list(list(names.values()))}), but the model has "
            f"{class_count}. List the model's class names in order with `classes`."
        )
    return {category: index for index, category in enumerate(categories)}, [names[item] for item in categories]


def _map_indices(
    used: set[int | str], names: dict[int | str, str], class_count: int | None, classes: Sequence[str], path: Path
) -> tuple[dict[int | str, int], list[str]]:
    required_count = max(map(int, used), default=-1) + 1
    if class_count is not None and required_count > class_count:
        raise InputError(
            f"{path} has the class index {required_count - 1}, but the model has {class_count} classes, numbered "
            "from 0. Give the labels of this model."
        )
    if names and class_count not in (None, len(names)):
        for order in _list_standard_orders():
            if len(order) == class_count and (mapping := _map_by_name(used, names, order)) is not None:
                return mapping, order
    class_names = list(classes) or [names.get(index, str(index)) for index in range(len(names))]
    return {category: int(category) for category in used}, class_names


def _map_by_name(
    categories: set[int | str], names: dict[int | str, str], order: Sequence[str]
) -> dict[int | str, int] | None:
    indices = {normalize_class_name(name): index for index, name in enumerate(order)}
    keys = {category: normalize_class_name(names[category]) for category in categories}
    return {category: indices[key] for category, key in keys.items()} if indices.keys() >= set(keys.values()) else None
