"""``box_correction`` on every code path, each of which must know the image's size."""

import numpy as np
import pytest
import reference
from bench import row_heads, zoo
from toy import SINGLE_HOOK, fcos, maps, scene

from mmdet_postproc import OptionError, PostProcFCOSHead

GROW = (-0.3, -0.1, 0.2, 0.4)
OPTIONS = dict(postproc=dict(box_correction=GROW))


def boxes(rows, correction):
    head = fcos(postproc=dict(box_correction=correction, class_names=list('abc')))
    found = zoo.predict(head, maps(head, rows), [zoo.meta(60, 100, (1, 1))])[0]
    return zoo.unpack(found).boxes.round(3).tolist()


def test_offsets_are_per_class_fractions_of_the_box_size():
    rows = [((10, 10, 30, 20), 0, 0.9, 1), ((50, 10, 60, 50), 1, 0.8, 1)]
    assert boxes(rows, (-0.1, 0.2, 0, 0.1)) == [[8, 12, 30, 21], [49, 18, 60, 54]]
    assert boxes(rows, dict(b=(0, 0, 0.5, 0))) == [[10, 10, 30, 20], [50, 10, 65, 50]]
    assert boxes([(rows[0][0], 0, 0.01, 1)], GROW) == []


def test_no_side_leaves_the_image_and_one_outside_is_not_clipped():
    rows = [((1, 1, 99, 59), 0, 0.9, 1), ((-5, 10, 105, 20), 1, 0.8, 1)]
    assert boxes(rows, GROW) == [[0, 0, 100, 60], [-5, 9, 105, 24]]


#: Two images of 100 x 80 and 280 x 160 pixels, resized to 160 x 120 and 140 x 120.
METAS = [zoo.meta(120, 160, (1.6, 1.5)), zoo.meta(120, 140, (0.5, 0.75))]
BORDERS = {True: [(100, 80), (280, 160)], False: [(160, 120), (140, 120)]}
if not zoo.MMDET2:  # as after mmdet 3's Pad
    METAS = [dict(meta, img_shape=(128, 160)) for meta in METAS]


def results(head, outputs, rescale):
    return list(map(zoo.unpack, zoo.predict(head, outputs, METAS, rescale=rescale)))


def assert_corrected(ours, plain, rescale):
    stopped = 0
    for own, before, size in zip(ours, plain, BORDERS[rescale]):
        expected = [reference.correct(box, GROW, size) for box in before.boxes]
        np.testing.assert_allclose(own.boxes, expected, atol=1e-3)
        np.testing.assert_equal(own[1:], before[1:])
        stopped += not np.allclose(expected, [reference.correct(b, GROW) for b in before.boxes])
    assert stopped


class Finishing(PostProcFCOSHead):
    def _bbox_post_process(self, *args, **kwargs):
        return super()._bbox_post_process(*args, **kwargs)


def _passing(self, *args, **kwargs):
    return getattr(PostProcFCOSHead, SINGLE_HOOK)(self, *args, **kwargs)


@pytest.mark.parametrize('rescale', [False, True])
@pytest.mark.parametrize(
    'kind', [PostProcFCOSHead, Finishing, type('Own', (PostProcFCOSHead,), {SINGLE_HOOK: _passing})]
)
def test_dense_heads(kind, rescale):
    outputs = scene(fcos())
    ours, plain = (results(fcos(kind, **cfg), outputs, rescale=rescale) for cfg in (OPTIONS, {}))
    assert_corrected(ours, plain, rescale)


@pytest.mark.parametrize('name', ['StandardRoIHead', 'StandardRoIHead, masks', 'TridentRoIHead'])
def test_roi_heads(name):
    def found(**options):
        head = row_heads.build_roi(name, True, max_per_img=20, **options)
        head.test_cfg.nms.iou_threshold = 1  # Trident's merge sees corrected boxes
        metas, head.test_branch_idx = METAS[:1] * (3 if 'Trident' in name else 1), -1
        batch = row_heads.predict_roi(head, metas, [12] * len(metas), True)
        return [row_heads.unpack_roi(result).found for result in batch]

    assert_corrected(found(**OPTIONS), found(), True)


def test_box_correction_is_rejected_on_an_rpn():
    with pytest.raises(OptionError, match='box_correction.*no meaning'):
        row_heads.build_rpn(True, **OPTIONS)
