"""The pipeline's kernels against the slow reference, ties and degenerate boxes included."""

import numpy as np
import pytest
import reference
from bench.scenes import clustered_boxes
from hypothesis import given
from hypothesis import strategies as st

from mmdet_postproc import InputError
from mmdet_postproc.core import pipeline
from mmdet_postproc.core.config.traits import HeadTraits
from mmdet_postproc.core.instances import Instances
from mmdet_postproc.core.options import parse
from mmdet_postproc.core.stages import base

CLASSES = 3
fractions = st.sampled_from([0, 0.1, 0.25, 0.3, 0.5, 0.7, 1])


def per_class(values):
    return st.lists(values, min_size=CLASSES, max_size=CLASSES)


@st.composite
def scenes(draw, exact=True):
    """Small whole-number boxes make ties, copies, lines and inside-out boxes common."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    count = draw(st.sampled_from([1, 2, 5, 16, 17, 40, 90, 270]))
    if not exact or draw(st.booleans()):
        boxes, scores, _ = clustered_boxes(count, rng.integers(2**16))
        boxes[0] = draw(st.sampled_from([boxes[0].tolist(), [-1e6, -1e6, 1e7, 1e7]]))
    else:
        corners = rng.integers(-6, 6, (count, 2))
        boxes = np.concatenate((corners, corners + rng.integers(-1, 7, (count, 2))), 1)
        scores = rng.integers(0, 9, count) / 8
    labels = rng.integers(draw(st.sampled_from([1, CLASSES])), size=count)
    return Instances(boxes.astype(np.float32), scores.astype(np.float32), labels)


@st.composite
def groupings(draw):
    """Keys for nms and for postproc, and the group of each class that they mean."""
    return draw(
        st.sampled_from(
            [
                ({}, {}, np.arange(CLASSES)),
                (dict(class_agnostic=True), {}, np.zeros(CLASSES)),
                ({}, dict(class_groups=[[2, 0]]), np.array([0, 1, 0])),
            ]
        )
    )


limits = st.one_of(
    st.just(([0] * CLASSES, [999] * CLASSES, 999)),
    st.tuples(per_class(fractions), per_class(st.integers(0, 9)), st.integers(0, 20)),
)


def run(instances, nms, postproc=(), limits=([0] * CLASSES, [999] * CLASSES, 999)):
    postproc = dict(postproc, conf_thr=limits[0], max_per_class=limits[1])
    cfg = dict(nms=nms, max_per_img=limits[2], postproc=postproc)
    before = [field.copy() for field in reference.arrays(instances)]
    result = pipeline.run(
        instances, parse(cfg, HeadTraits(has_factor=False, num_classes=CLASSES)).stages
    )
    assert all(map(np.array_equal, before, reference.arrays(instances)))
    assert result.labels.tolist() == instances.labels[result.indices].tolist()
    return result


@pytest.mark.parametrize('method', ['hard', 'naive', 'linear', 'gaussian'])
@given(
    scenes(),
    per_class(fractions),
    st.sampled_from(['iou', 'diou', 'ios']),
    st.sampled_from([0, 1]),
    st.sampled_from([0, 1e-3, 0.25]),
    groupings(),
    limits,
)
def test_greedy(method, instances, thresholds, metric, offset, min_score, grouping, limits):
    nms = dict(grouping[0], iou_threshold=thresholds, metric=metric, offset=offset)
    if method != 'hard':
        nms.update(type='soft_nms', method=method, sigma=0.4, min_score=min_score)
    groups, box_thresholds = grouping[2][instances.labels], np.array(thresholds)[instances.labels]
    kept = reference.greedy(
        instances.boxes,
        instances.scores,
        groups,
        box_thresholds,
        method,
        metric,
        offset,
        0.4,
        min_score,
    )
    kept = reference.limit(kept, instances.labels, *limits)
    result = run(instances, nms, grouping[1], limits)
    assert result.indices.tolist() == [index for index, _ in kept]
    np.testing.assert_allclose(result.scores, [score for _, score in kept], rtol=1e-5, atol=1e-30)
    assert np.array_equal(result.boxes, instances.boxes[result.indices])


@given(scenes(), st.sampled_from(['linear', 'gaussian']), groupings(), limits)
def test_matrix(instances, kernel, grouping, limits):
    nms = dict(grouping[0], type='matrix_nms', kernel=kernel, sigma=1.5, min_score=0.0101)
    scores = reference.matrix(
        instances.boxes, instances.scores, grouping[2][instances.labels], kernel, 1.5
    )
    result = run(instances, nms, grouping[1])
    assert sorted(result.indices) == [i for i, score in enumerate(scores) if score >= 0.0101]
    np.testing.assert_allclose(result.scores, np.array(scores)[result.indices], rtol=1e-5)
    pairs = list(zip(result.indices, result.scores))
    assert pairs == reference.by_score(pairs)
    limited = run(instances, nms, grouping[1], limits)
    assert list(zip(limited.indices, limited.scores)) == reference.limit(
        pairs, instances.labels, *limits
    )


@given(scenes(exact=False), per_class(fractions), groupings())
def test_wbf(instances, thresholds, grouping):
    box_thresholds = np.array(thresholds)[instances.labels]
    clusters = reference.wbf(
        instances.boxes, instances.scores, grouping[2][instances.labels], box_thresholds
    )
    result = run(instances, dict(grouping[0], type='wbf', iou_threshold=thresholds), grouping[1])
    assert result.indices.tolist() == list(clusters)
    assert np.array_equal(result.scores, instances.scores[result.indices])
    np.testing.assert_allclose(result.boxes, list(clusters.values()), rtol=1e-6)


@given(scenes(), st.sampled_from(['score', 'paa']), fractions, st.sampled_from(['nms', 'soft_nms']))
def test_voting(instances, method, min_iou, kind):
    nms, few = dict(type=kind, iou_threshold=0.5), ([0] * CLASSES, [9] * CLASSES, 12)
    plain = run(instances, nms, limits=few)
    result = run(instances, nms, dict(voting=method, voting_iou=min_iou), few)
    assert np.array_equal(result.indices, plain.indices)
    assert np.array_equal(result.scores, plain.scores)
    for box, before, label in zip(result.boxes, plain.boxes, plain.labels):
        expected = reference.vote(before, label, *reference.arrays(instances), method, min_iou)
        np.testing.assert_allclose(box, expected, rtol=1e-5, atol=1e-5)


@given(scenes(), fractions, groupings())
def test_consensus(instances, weight, grouping):
    unsuppressed = run(instances, None, dict(consensus=weight))
    rescored = instances.replace(scores=unsuppressed.scores[np.argsort(unsuppressed.indices)])
    np.testing.assert_allclose(
        rescored.scores, reference.consensus(*reference.arrays(instances), weight), rtol=1e-5
    )
    # The later stages see only the new scores, and groups of classes do not share support.
    nms, later = dict(grouping[0], type='soft_nms'), dict(grouping[1], voting='paa')
    result = run(instances, nms, dict(later, consensus=weight))
    expected = run(rescored, nms, later)
    assert all(map(np.array_equal, reference.arrays(result), reference.arrays(expected)))


def test_consensus_takes_a_negative_score_for_zero():
    instances = Instances(
        np.float32([[0, 0, 9, 9]] * 2), np.float32([1, -1]), np.zeros(2, np.int64)
    )
    assert run(instances, None, dict(consensus=0.5)).scores.tolist() == pytest.approx([0.2**0.5, 0])


def test_consensus_looks_at_few_pairs_and_refuses_too_many(monkeypatch):
    instances = Instances(*clustered_boxes(50_000, 0))
    monkeypatch.setattr(base, 'MAX_PAIRS', 60 * len(instances.scores))
    assert len(run(instances, None, dict(consensus=1)).scores) == 999
    with pytest.raises(InputError, match='pairs of overlapping boxes'):
        run(instances.replace(boxes=instances.boxes[[0] * 50_000]), None, dict(consensus=1))


@given(scenes(), limits)
def test_no_suppression_still_sorts_and_limits(instances, limits):
    kept = reference.limit(
        reference.by_score(enumerate(instances.scores)), instances.labels, *limits
    )
    assert run(instances, None, limits=limits).indices.tolist() == [index for index, _ in kept]
