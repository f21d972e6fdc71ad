"""``Instances`` and ``Geometry``, on examples that can be checked by hand."""

import numpy as np
import pytest

from mmdet_postproc import InputError
from mmdet_postproc.core import pipeline
from mmdet_postproc.core.config.traits import HeadTraits
from mmdet_postproc.core.geometry import Geometry
from mmdet_postproc.core.instances import Instances, concatenate, pool
from mmdet_postproc.core.options import parse

pytestmark = pytest.mark.one_stack

HALF_SIZE = Geometry(original_size=(200, 100), scale=(0.5, 0.5))


def three_boxes():
    """Boxes 0 and 2 have an IoU of 0.8. Each mask is filled with 10 plus its row."""
    return Instances(
        boxes=np.float32([[0, 0, 10, 8], [50, 0, 60, 10], [0, 0, 10, 10]]),
        scores=np.float32([0.5, 0.7, 0.9]),
        labels=np.int64([0, 1, 0]),
        masks=np.uint8([10, 11, 12]).repeat(4).reshape(3, 2, 2),
        geometry=HALF_SIZE,
    )


@pytest.mark.parametrize(
    'index, rows',
    [
        (np.int64([2, 0, 2]), [2, 0, 2]),
        (np.int64([]), []),
        (np.array([True, False, True]), [0, 2]),
        (slice(1, None), [1, 2]),
        (slice(None, None, 2), [0, 2]),
        (slice(None, None, -1), [2, 1, 0]),
    ],
)
def test_indexing_selects_from_every_column(index, rows):
    instances = three_boxes()
    selected = instances[index]
    assert len(selected) == len(rows)
    assert selected.geometry == HALF_SIZE
    assert list(selected.columns) == ['boxes', 'scores', 'labels', 'masks']
    for name, column in selected.columns.items():
        assert column.tolist() == [instances.columns[name][row].tolist() for row in rows]
        assert column.flags.c_contiguous  # the kernels are compiled for that


def test_replace_does_not_change_the_original():
    instances = three_boxes()
    changed = instances.replace(labels=np.int64([4, 5, 6]), levels=np.int64([7, 8, 9]))
    assert (changed.labels.tolist(), changed.levels.tolist()) == ([4, 5, 6], [7, 8, 9])
    assert instances.labels.tolist() == [0, 1, 0]
    assert 'levels' not in instances.columns


@pytest.mark.parametrize(
    'nms, masks, scores',
    [
        (None, [12, 11, 10], [0.9, 0.7, 0.5]),
        (dict(type='nms', iou_threshold=0.5), [12, 11], [0.9, 0.7]),
        (dict(type='soft_nms'), [12, 11, 10], [0.9, 0.7, 0.5 * (1 - 0.8)]),
        (dict(type='wbf'), [12, 11], [0.9, 0.7]),  # a cluster takes its best member's mask
    ],
)
def test_an_unknown_column_follows_its_boxes_through_the_pipeline(nms, masks, scores):
    stages = parse(dict(nms=nms), HeadTraits(has_factor=False)).stages
    kept = pipeline.run(three_boxes(), stages)
    assert kept.masks.tolist() == [[[value] * 2] * 2 for value in masks]
    assert kept.indices.tolist() == [value - 10 for value in masks]
    assert kept.scores.tolist() == pytest.approx(scores)
    assert kept.geometry == HALF_SIZE


def test_concatenate_keeps_the_common_columns_and_the_first_geometry():
    first = three_boxes()[2:].replace(levels=np.int64([4]))
    second = three_boxes()[:2].with_geometry(Geometry())
    joined = concatenate([first, second])
    assert list(joined.columns) == ['boxes', 'scores', 'labels', 'masks']
    assert joined.masks[:, 0, 0].tolist() == [12, 10, 11]
    assert joined.labels.tolist() == [0, 0, 1]
    assert joined.geometry == HALF_SIZE


def test_pool_numbers_the_parts_including_empty_ones():
    instances = three_boxes()
    pooled = pool([instances[:2], instances[:0], instances[2:]])
    assert pooled.sources.tolist() == [0, 0, 2]
    assert pooled.masks[:, 0, 0].tolist() == [10, 11, 12]


@pytest.mark.parametrize(
    'geometry, expected',
    [
        (Geometry(), [10, 20, 30, 60]),
        (Geometry(scale=(2, 4)), [5, 5, 15, 15]),
        (Geometry(flipped_extent=(100, None)), [70, 20, 90, 60]),
        (Geometry(flipped_extent=(None, 70)), [10, 10, 30, 50]),
        (Geometry(flipped_extent=(100, 70)), [70, 10, 90, 50]),
        (Geometry(offset=(1000, 2000)), [1010, 2020, 1030, 2060]),
        # Scaled to (5, 5, 15, 15), flipped to (85, 55, 95, 65), and then shifted.
        (Geometry(None, (2, 4), (100, 70), (1000, 2000)), [1085, 2055, 1095, 2065]),
    ],
)
def test_to_original(geometry, expected):
    boxes = np.float32([[10, 20, 30, 60]])
    mapped = geometry.to_original(boxes)
    assert (mapped.tolist(), mapped.dtype) == ([expected], np.float32)
    assert boxes.tolist() == [[10, 20, 30, 60]]
    assert geometry.to_original(boxes[:0]).shape == (0, 4)
    assert geometry.is_original == (expected == [10, 20, 30, 60])


def test_rotated_boxes_cannot_be_mapped():
    with pytest.raises(InputError, match='5 numbers'):
        HALF_SIZE.to_original(np.zeros((1, 5), np.float32))


def test_in_original_image_maps_the_boxes_once():
    mapped = three_boxes().in_original_image()
    assert mapped.boxes[0].tolist() == [0, 0, 20, 16]
    assert mapped.masks[:, 0, 0].tolist() == [10, 11, 12]
    assert mapped.geometry == Geometry(original_size=(200, 100))
    assert mapped.in_original_image() is mapped


# An image 200 wide and 100 high, resized to 400 by 300 and padded to 416 by 320.
META = dict(ori_shape=(100, 200), img_shape=(320, 416), scale_factor=(2.0, 3.0))
MMDET2_META = dict(ori_shape=(100, 200, 3), scale_factor=np.float32([2, 3, 2, 3]))


@pytest.mark.parametrize(
    'meta, rescaled, original_size, scale, image_size',
    [
        (META, False, (200, 100), (2, 3), [400, 300]),
        (META, True, (200, 100), (1, 1), [200, 100]),
        (MMDET2_META, False, (200, 100), (2, 3), [400, 300]),
        (dict(META, scale_factor=2), False, (200, 100), (2, 2), [400, 200]),
        (dict(img_shape=(300, 400), scale_factor=(2, 3)), False, (200, 100), (2, 3), [400, 300]),
        (dict(img_shape=(300, 400), scale_factor=(2, 3)), True, (200, 100), (1, 1), [200, 100]),
        # Without a scale factor, only img_shape is known to be in the boxes' pixels.
        (dict(ori_shape=(100, 200), img_shape=(300, 400)), False, (400, 300), (1, 1), [400, 300]),
    ],
)
def test_from_meta_and_image_size(meta, rescaled, original_size, scale, image_size):
    geometry = Geometry.from_meta(meta, rescaled)
    assert geometry == Geometry(original_size, scale)
    assert geometry.image_size.tolist() == image_size


def test_a_meta_without_shapes_has_no_image_size():
    assert Geometry.from_meta({}, rescaled=False).image_size is None
