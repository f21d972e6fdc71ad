"""COCO's box mAP through faster-coco-eval, as a reference that shares no code with the plugin."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

import faster_coco_eval as library
import numpy as np

from mmdet_postproc import InputError


class CocoMap(NamedTuple):
    mean_ap: float  # over IoU 0.5 to 0.95
    ap50: float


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
    """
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
    params = evaluation.params
    params.areaRng, params.areaRngLbl, params.maxDets = params.areaRng[:1], ['all'], [100]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = np.asarray(evaluation.eval['precision'])  # IoU first; -1 for an absent class
    return CocoMap(*(float(part[part > -1].mean()) for part in (precision, precision[0])))


def _numbered(entries: Any) -> dict[Any, int]:
    return {name: n for n, name in enumerate(sorted({entry['id'] for entry in entries}), 1)}


def _annotation(image: int, category: int, box: Any, **more: Any) -> dict[str, Any]:
    x, y, width, height = map(float, box)
    box, area = [x, y, width, height], width * height
    return {'image_id': image, 'category_id': category, 'bbox': box, 'area': area, **more}
