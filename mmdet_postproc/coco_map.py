"""COCO's box mAP, through faster-coco-eval. Imports no mm* package."""

from __future__ import annotations

import importlib
from collections import Counter
from typing import Any, Mapping, NamedTuple

import numpy as np

from .errors import InputError

#: How many detections of an image count for LVIS, whatever their classes.
LVIS_MAX_DETECTIONS = 300


class CocoMap(NamedTuple):
    mean_ap: float  # over IoU 0.5 to 0.95
    ap50: float


def import_extra(name: str) -> Any:
    """Import a library of the ``tune`` extra, or say in one line how to get it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. Install the extra: pip install 'mmdet-postproc[tune]'", name=error.name
        ) from error


def coco_map(
    ground_truth: Mapping[str, Any],
    image_ids: Any,
    category_ids: Any,
    boxes: Any,
    scores: Any,
) -> CocoMap:
    """Score detections against the content of a COCO annotation file, which stays unchanged.

    The four arrays have an entry for each detection. ``boxes`` are x, y, width and height. As in
    pycocotools, the best 100 detections of each class in an image count, and those of a category
    that the ground truth does not list are left out.

    If the images have ``verified_category_ids``, as ``Truth.as_coco`` gives them for federated
    labels, the rules are LVIS's: an image's best 300 detections count, and in other categories
    only those that match.
    """
    library = import_extra('faster_coco_eval')
    try:
        # Dense numbers in the order of the ids, which is how equal scores are ranked.
        images = _numbered(ground_truth['images'])
        categories = _numbered(ground_truth['categories'])
        objects = [
            _annotation(
                images[entry['image_id']],
                categories[entry['category_id']],
                entry['bbox'],
                iscrowd=int(entry.get('iscrowd', 0)),
            )
            for entry in ground_truth['annotations']
            if entry['image_id'] in images and entry['category_id'] in categories
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f'the ground truth is not in COCO format: {error!r}') from error
    if all(entry['iscrowd'] for entry in objects):
        raise InputError('the ground truth has no objects, so mAP is undefined')

    found = []
    columns = (np.asarray(column).tolist() for column in (image_ids, category_ids, boxes, scores))
    for image, category, box, score in zip(*columns):
        if image not in images:
            raise InputError(f'a detection is in image {image!r}, which the ground truth lacks')
        if category in categories:
            found.append(_annotation(images[image], categories[category], box, score=score))

    verified = {
        images[entry['id']]: {categories[each] for each in entry['verified_category_ids']}
        for entry in ground_truth['images']
        if 'verified_category_ids' in entry
    }
    if verified:
        objects, found = _federated(objects, found, verified)

    def data_set(annotations: list[dict[str, Any]]) -> Any:
        for number, annotation in enumerate(annotations, 1):
            annotation['id'] = number
        return library.COCO(
            dict(
                images=[dict(id=number) for number in images.values()],
                categories=[dict(id=number) for number in categories.values()],
                annotations=annotations,
            )
        )

    evaluation = library.COCOeval_faster(data_set(objects), data_set(found), 'bbox')
    params, most = evaluation.params, LVIS_MAX_DETECTIONS if verified else 100
    params.areaRng, params.areaRngLbl, params.maxDets = params.areaRng[:1], ['all'], [most]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = np.asarray(evaluation.eval['precision'])  # IoU first; -1 for an absent class
    return CocoMap(*(float(part[part > -1].mean()) for part in (precision, precision[0])))


def _federated(
    objects: list[dict[str, Any]], found: list[dict[str, Any]], verified: Mapping[int, set[int]]
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The annotations and detections under which COCO's rules give LVIS's result."""
    present = {(entry['image_id'], entry['category_id']) for entry in objects}
    # A detection that matches no object then lies in a crowd.
    partial = [(image, own) for image, own in present if own not in verified[image]]
    crowds = [_annotation(*place, (-1e6, -1e6, 2e6, 2e6), iscrowd=1) for place in partial]
    counts: Counter[int] = Counter()
    kept = []
    for entry in sorted(found, key=lambda entry: -entry['score']):
        image, category = place = entry['image_id'], entry['category_id']
        counts[image] += 1
        is_judged = place in present or category in verified[image]
        if is_judged and counts[image] <= LVIS_MAX_DETECTIONS:
            kept.append(entry)
    return objects + crowds, kept


def _numbered(entries: Any) -> dict[Any, int]:
    return {name: n for n, name in enumerate(sorted({entry['id'] for entry in entries}), 1)}


def _annotation(image: int, category: int, box: Any, **more: Any) -> dict[str, Any]:
    x, y, width, height = map(float, box)
    box, area = [x, y, width, height], width * height
    return {'image_id': image, 'category_id': category, 'bbox': box, 'area': area, **more}
