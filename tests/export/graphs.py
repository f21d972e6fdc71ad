"""A head's post-processing alone as an ONNX graph, with the inputs of ``export``'s."""

import numpy as np
from bench import zoo
from bench.export import HeadGraph
from bench.scenes import head_outputs


def assert_agrees(graph, head, outputs, metas):
    """Returns how many detections there were."""
    # The graph knows the original size only as img_shape / scale_factor, which these metas round.
    metas = [dict(meta, ori_shape=None) for meta in metas]
    expected = list(map(zoo.unpack, zoo.predict(head, outputs, metas, rescale=True)))
    cap = head.test_cfg.get('max_per_img')
    found = graph.detections(outputs, metas)
    assert [zoo.mismatch(a, b, cap) for a, b in zip(found, expected)] == [None] * len(metas)
    assert all((np.diff(result.scores) <= 0).all() for result in found)
    return sum(len(result.scores) for result in expected)


def graph_of(head):
    return HeadGraph.of(head, head_outputs(head, (64, 96), 2, seed=0))
