"""The tensor form of each stage, compared with the slow reference implementation."""

import numpy as np
import pytest
import reference
import torch
from bench.scenes import clustered_boxes
from hypothesis import given, settings
from hypothesis import strategies as st

from mmdet_postproc.core import pipeline
from mmdet_postproc.core.config.traits import HeadTraits
from mmdet_postproc.core.geometry import Geometry
from mmdet_postproc.core.instances import Instances
from mmdet_postproc.core.options import parse
from mmdet_postproc.core.select import Field, Outputs
from mmdet_postproc.heads.tracing.select import Selector, levels_of

pytestmark = pytest.mark.one_stack
CLASSES = 3
IMAGE_SIZE = np.float32([400, 4])  # some boxes of either kind cross it
fractions = st.sampled_from([0, 0.1, 0.3, 0.5, 0.7, 1])
seeds = st.integers(0, 2**16)


def per_class(values):
    return values | st.lists(values, min_size=CLASSES, max_size=CLASSES)


def optional(**keys):
    return st.fixed_dictionaries({}, optional=keys)


def method(required, **keys):
    return st.fixed_dictionaries({k: st.just(v) for k, v in required.items()}, optional=keys)


greedy_keys = dict(metric=st.sampled_from(['iou', 'diou', 'ios']), offset=st.integers(0, 1))
methods = st.one_of(
    st.builds(
        dict, optional(**greedy_keys), type=st.just('nms'), iou_threshold=per_class(fractions)
    ),
    method(
        dict(type='soft_nms'),
        method=st.sampled_from(['linear', 'gaussian', 'naive']),
        iou_threshold=per_class(fractions),
        min_score=st.sampled_from([0.01, 0.2]),
        **greedy_keys,
    ),
    method(dict(type='matrix_nms'), kernel=st.just('linear'), min_score=st.just(0.21)),
)
groupings = st.sampled_from(
    [({}, {}), (dict(class_agnostic=True), {}), ({}, dict(class_groups=[[2, 0]]))]
)
later_stages = optional(
    conf_thr=per_class(st.sampled_from([0, 0.11, 0.41])),
    max_per_class=per_class(st.integers(1, 9)),
    voting=st.sampled_from(['score', 'paa']),
    box_correction=per_class(st.tuples(*[st.sampled_from([-0.5, 0, 0.1])] * 4)),
)


def candidates(seed, count, on_a_grid):
    """Small whole-number boxes make ties, duplicates, and empty or inverted boxes common."""
    rng = np.random.default_rng(seed)
    boxes, scores, _ = clustered_boxes(count, seed)
    if on_a_grid:
        corners = rng.integers(-6, 6, (count, 2))
        boxes = np.concatenate((corners, corners + rng.integers(-1, 7, (count, 2))), 1)
        scores = rng.integers(1, 9, count) / 8
    scores[0] = 1  # so that something is kept
    return boxes.astype(np.float32), scores.astype(np.float32), rng.integers(CLASSES, size=count)


def stages_of(has_factor=False, **cfg):
    return parse(cfg, HeadTraits(has_factor=has_factor, num_classes=CLASSES)).stages


def run(boxes, scores, labels, stages, factors=None):
    tensors = [None if a is None else torch.tensor(a) for a in (boxes, scores, labels, factors)]
    kept = pipeline.run_tensors(Instances(*tensors), stages, CLASSES, torch.tensor(IMAGE_SIZE))
    return [part.numpy() for part in (kept.boxes, kept.scores, kept.labels)]


def assert_close(ours, theirs):
    np.testing.assert_array_equal(ours[2], theirs[2])
    np.testing.assert_allclose(ours[1], theirs[1], rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(ours[0], theirs[0], atol=1e-3)


@settings(max_examples=250)
@given(seeds, st.sampled_from([1, 5, 40, 110]), st.booleans(), methods, groupings, st.data())
def test_suppression_limits_and_voting(seed, count, on_a_grid, nms, grouping, data):
    # Mathematically equal decayed scores can differ in their last bit, and so in order.
    is_exact = nms['type'] == 'nms' or nms.get('method') == 'naive'
    found = candidates(seed, count, on_a_grid and is_exact)
    stages = stages_of(
        nms={**nms, **grouping[0]},
        postproc={**data.draw(later_stages), **grouping[1]},
        max_per_img=data.draw(st.sampled_from([None, 1, 12])),
    )
    assert_close(run(*found, stages), reference.finish(*found, stages, IMAGE_SIZE))


@settings(max_examples=30)
@given(seeds, st.sampled_from([1, 30, 130]), st.booleans(), st.sampled_from([0.3, 1]))
def test_consensus(seed, count, on_a_grid, weight):
    found = candidates(seed, count, on_a_grid)
    _, scores, _ = run(*found, stages_of(nms=None, postproc=dict(consensus=weight)))
    np.testing.assert_allclose(
        scores, np.sort(reference.consensus(*found, weight))[::-1], rtol=1e-4
    )


@settings(max_examples=100)
@given(seeds, methods, groupings, later_stages, st.data())
def test_the_stages_that_the_reference_lacks_equal_the_kernels(seed, nms, grouping, later, data):
    boxes, scores, labels = candidates(seed, 60, False)
    factors = np.random.default_rng(seed).random(60, np.float32)
    boxes[3, 0], scores[4], factors[5] = np.inf, np.nan, -0.5
    more = optional(
        max_candidates=st.integers(0, 70),
        fusion=st.sampled_from(['none', 'sqrt']),
        calibration=st.sampled_from([[(0.2, 0.5)], [(0, 0.1), (0.3, 0.4), (0.6, 0.5), (1, 0.9)]]),
    )
    cut = dict(score_threshold=st.just(0.3)) if nms['type'] == 'nms' else {}
    stages = stages_of(
        has_factor=True,
        nms={**nms, **grouping[0], **data.draw(optional(max_num=st.just(9), **cut))},
        postproc={**later, **grouping[1], **data.draw(more)},
        **data.draw(optional(min_bbox_size=st.just(40), max_per_img=st.integers(0, 9))),
    )
    expected = pipeline.run(
        Instances(boxes, scores, labels, factors, geometry=Geometry(tuple(IMAGE_SIZE))), stages
    )
    assert_close(
        run(boxes, scores, labels, stages, factors),
        (expected.boxes, expected.scores, expected.labels),
    )


@settings(max_examples=200)
@given(
    seeds,
    st.sampled_from(['sigmoid', 'none']),
    st.sampled_from(['level', 'priors']),
    optional(score_thr=st.sampled_from([-1, 0.05, 0.3]), nms_pre=st.integers(0, 30)),
    optional(
        fusion=st.sampled_from(['none', 'sqrt']),
        threshold_on=st.just('fused'),
        topk_on=st.just('fused'),
        multi_label=st.just(False),
    ),
    st.booleans(),
)
def test_selection(seed, activation, scope, cfg, postproc, inclusive):
    """Few distinct values, so that top-k splits ties. Custom scores may be negative."""
    torch.manual_seed(seed)
    cls, factor = (torch.randint(-3, 4, (2, 2 * width, 3, 4)) * 0.37 for width in (CLASSES, 1))
    if scope == 'priors' and activation == 'none':
        cls, factor = cls.abs(), factor.abs()
    factor = factor * 1.3
    traits = HeadTraits(topk_scope=scope, inclusive=inclusive, factor_thr_key='conf_thr')
    options = parse(dict(cfg, postproc=postproc, conf_thr=0.3 * inclusive), traits)
    (level,) = levels_of(Outputs(Field([cls]), Field([cls]), Field([factor]), CLASSES, activation))
    chosen = Selector(options, activation).of_level(level, torch.tensor(1), None)

    def fused(scores, factors):
        return options.stages.fusion.fuse(scores, factors)

    maps = [cls[1]], [factor[1]], CLASSES, options.selection, fused, activation == 'none'
    found = zip(chosen.priors.tolist(), chosen.labels.tolist())
    assert [(0, *place) for place in found] == reference.select(*maps)
