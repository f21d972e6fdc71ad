"""The parser of ``test_cfg``."""

import numpy as np
import pytest
from bench.scenes import clustered_boxes
from hypothesis import given, settings
from hypothesis import strategies as st

from mmdet_postproc import OptionError
from mmdet_postproc.core import pipeline
from mmdet_postproc.core.config.cache import cached
from mmdet_postproc.core.config.traits import HeadTraits
from mmdet_postproc.core.instances import Instances
from mmdet_postproc.core.options import CFG_KEYS, POSTPROC_KEYS, parse
from mmdet_postproc.core.registry import BUILT_IN_SUPPRESSIONS, MMCV_SUPPRESSIONS
from mmdet_postproc.core.stages.suppression.config import METHODS

HEAD = HeadTraits(has_factor=True, num_classes=3)
NAMES = ['person', 'bicycle', 'car']
NMS = dict(type='nms', iou_threshold=0.5)


def with_postproc(**keys):
    return dict(nms=NMS, postproc=keys)


@pytest.mark.parametrize(
    'cfg, message',
    [
        (dict(score_treshold=0.5), r"score_treshold=0.5.*'score_thr'"),
        (dict(score_threshold=0.5), "'score_thr'"),
        (dict(max_per_image=5), "'max_per_img'"),
        (dict(nms_per=5), "'nms_pre'"),
        (dict(post_proc={}), "'postproc'"),
        (dict(postprocess={}), "'postproc'"),
        (dict(Score_Thresh=0.5), "'score_thr'"),
        (dict(min_box_size=1), "'min_bbox_size'"),
        (dict(max_pre_img=1), "'max_per_img'"),
        (dict(max_per_class=5), 'belongs in test_cfg.postproc'),
        (dict(tta_cfg={}), 'use tta_model'),
        (dict(score_thr=50), 'score_thr=50.*to 1'),
        (dict(score_thr='0.5'), "score_thr='0.5'"),
        (dict(nms_pre=-5), 'nms_pre=-5.*-1 or None'),
        (dict(max_per_img=2.5), 'whole number'),
        (dict(nms=dict(NMS, iou_threshold=50)), 'iou_threshold=50.*from 0 to 1'),
        (dict(nms=dict(NMS, iou_threshold=float('nan'))), 'iou_threshold=nan'),
        (dict(nms=dict(NMS, iou_threshold={0: 0.5})), 'class 1 has no value'),
        (dict(nms=dict(type='nms')), 'needs iou_threshold'),
        (dict(nms=dict(type='softnms')), "nms, soft_nms, matrix_nms, wbf.*did you mean 'soft_nms'"),
        (dict(nms=dict(type='print(1)')), 'choose from'),
        (dict(nms=dict(NMS, sigma=0.5)), 'nms.sigma=0.5.*_delete_=True'),
        (dict(nms=dict(NMS, iou_treshold=0.5)), "did you mean 'iou_threshold'"),
        (dict(nms=dict(type='soft_nms', sigma=0)), 'above 0'),
        (dict(nms=dict(type='soft_nms', method='gauss')), "did you mean 'gaussian'"),
        (dict(nms=dict(type='wbf', conf_type='mean')), 'choose from avg, max'),
        (dict(nms=dict(type='nms_rotated', iou_threshold=50)), 'from 0 to 1'),
        (dict(nms='nms'), 'give a dict'),
        (with_postproc(max_per_clas=1), "did you mean 'max_per_class'"),
        (with_postproc(fusion='root'), 'product, sqrt, power, none'),
        (with_postproc(exponents=(1, 2)), "needs fusion='power'"),
        (with_postproc(fusion='power', exponents=(0, 0)), 'above 0'),
        (with_postproc(fusion='power', exponents=(-1, 1)), 'from 0'),
        (with_postproc(multi_label='no'), 'True or False'),
        (with_postproc(consensus=2), 'consensus=2.*from 0 to 1'),
        (with_postproc(consensus=True), 'consensus=True'),
        (with_postproc(voting_iou=0.5), 'needs voting'),
        (with_postproc(box_correction=0.1), 'four fractions'),
        (with_postproc(box_correction=(0, 0, 0)), 'four fractions'),
        (with_postproc(box_correction=(-2, -1, 2, 1)), 'from -0.5 to 0.5'),
        (with_postproc(box_correction=[(0, 0, 0, 0.1)] * 4), '4 entries, but there are 3 classes'),
        (with_postproc(conf_thr=[0.1, 0.2]), '2 entries, but there are 3 classes'),
        (with_postproc(conf_thr={3: 0.1}), 'from 0 to 2'),
        (with_postproc(conf_thr=dict(person=0.1)), 'give class_names'),
        (
            with_postproc(conf_thr=dict(persn=0.1), class_names=NAMES),
            "'persn'.*did you mean 'person'",
        ),
        (with_postproc(conf_thr=dict(a=0.1), class_names=['a', 'b', 'a']), 'share that name'),
        (with_postproc(class_names=NAMES[:2]), '2 names, but there are 3'),
        (with_postproc(class_groups=[0, 1]), 'list of lists'),
        (with_postproc(class_groups=[[0, 1], [1, 2]]), 'listed twice'),
        (dict(nms=None, postproc=dict(class_groups=[[0, 1]])), 'needs an nms'),
        (with_postproc(extra_fields=['logits']), 'class_scores, prior_inds, levels'),
    ],
)
def test_an_error_names_key_value_and_what_is_allowed(cfg, message):
    with pytest.raises(OptionError, match=message):
        parse(cfg, HEAD)


def test_what_merging_and_other_code_leave_in_a_config_is_accepted():
    unrelated = dict(mask_thr=0.5, mask_thr_binary=0.5, deploy_nms_pre=9, nms_post=9, my_key=None)
    nms = dict(_delete_=True, iou_thr=0.4, split_thr=9)
    postproc = dict(_delete_=True, max_per_class={0: 5, '0': 7, 'default': -1, 'car': 0})
    cfg = dict(unrelated, nms=nms, postproc=dict(postproc, class_names=NAMES))
    stages = parse(cfg, HEAD).stages
    assert stages.method.params['iou_threshold'].tolist() == [0.4]
    assert stages.limits.max_per_class.tolist() == [7, 2**62, 0]


def test_the_cache_tells_apart_values_that_compare_equal():
    assert cached(parse, dict(max_per_img=1), HEAD) is cached(parse, dict(max_per_img=1), HEAD)
    with pytest.raises(OptionError):
        cached(parse, dict(max_per_img=True), HEAD)
    for last in (0.5, 0.6):
        cfg = with_postproc(conf_thr=np.array([0.1, 0.1, last]))
        assert cached(parse, cfg, HEAD).stages.limits.conf_thr[2] == np.float32(last)


def test_no_built_in_method_can_be_registered_over():
    assert {*METHODS, *MMCV_SUPPRESSIONS} == set(BUILT_IN_SUPPRESSIONS)


words = st.sampled_from(
    [*METHODS, *NAMES, 'default', '0', 'sqrt', 'power', 'fused', 'paa', 'gaussian', 'ios', 'levels']
)
junk = st.recursive(
    st.one_of(
        words,
        st.sampled_from([None, True, -1, 0, 1, 2, 0.5, 10**400, NAMES, (1, 2)]),
        st.floats(),
        st.text(max_size=3),
    ),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words | st.integers(-1, 3), inner),
    max_leaves=4,
)


def some(keys):
    return st.dictionaries(st.sampled_from(sorted(keys)), junk, max_size=2)


@settings(max_examples=1000)
@given(
    st.just({}) | some(CFG_KEYS),
    st.sampled_from(list(METHODS)),
    st.just({}) | some({'type', 'class_agnostic', 'max_num'}.union(*METHODS.values())),
    st.just({}) | some(POSTPROC_KEYS),
)
def test_any_config_gives_a_clear_error_or_a_sound_result(top, kind, nms, postproc):
    cfg = {'nms': {'type': kind, **nms}, 'postproc': postproc, **top}
    try:
        stages = cached(parse, cfg, HEAD).stages
    except OptionError as error:
        assert str(error).startswith('test_cfg.')
        return
    boxes, scores, labels = clustered_boxes(30, 0, 3)
    result = pipeline.run(Instances(boxes, scores, labels, scores), stages)
    assert np.isfinite(result.boxes).all()
    assert (np.diff(result.scores) <= 0).all()


@pytest.mark.parametrize(
    'imports, name, expected',
    [
        ('from mmcv.ops import nms', 'nms', 'nms'),
        ('import mmcv.ops', 'mmcv.ops.soft_nms', 'soft_nms'),
    ],
)
def test_a_pure_python_config_names_the_method_by_its_function(tmp_path, imports, name, expected):
    mmengine = pytest.importorskip('mmengine')
    path = tmp_path / 'config.py'
    path.write_text(f'{imports}\ntest_cfg = dict(nms=dict(type={name}, iou_threshold=0.5))\n')
    cfg = mmengine.Config.fromfile(path, lazy_import=True).test_cfg
    for form in (cfg, cfg.to_dict(), cfg._to_lazy_dict()):
        assert cached(parse, form, HEAD).stages.method.type == expected
