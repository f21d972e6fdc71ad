"""The IoU by which result files are compared with annotations. It runs on every stack."""

import numpy as np

from mmdet_postproc.coco_files.matching import overlaps


def test_overlaps_of_boxes_given_by_corner_and_size():
    first = np.array([[0, 0, 10, 10], [5, 5, 0, 0]])
    second = np.array([[0, 0, 10, 10], [5, 0, 10, 10], [10, 0, 5, 5]])
    np.testing.assert_allclose(overlaps(first, second), [[1, 1 / 3, 0], [0, 0, 0]])
