"""The ``export`` command: validate the config, trace, verify, and only then write."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Mapping, Sequence

from torch import nn

from .. import runtime
from ..errors import InputError, OptionError
from ..files import atomic_write, require_safe_output
from ..heads.capture import find_heads
from ..heads.head_options import HeadOptions
from ..heads.tracing.route import obstacles
from ..runtime.common import as_input_error
from ..runtime.sites import at, detectors
from . import batches, metadata, verify
from .compat import prepared
from .onnx_file import OPSET, finalised, require_libraries, session
from .whole import traced_detector

_VERIFICATION_IMAGES = 4


def export(
    config: str | Path,
    checkpoint: str | Path,
    out: Path,
    images: Sequence[Path] | None = None,
    size: Sequence[int] | None = None,
    batch: int | None = None,
    opset: int | None = None,
    cfg_options: Mapping[str, object] | None = None,
) -> list[verify.BatchComparison]:
    """Export a detector to ONNX, and write the file only if the graph agrees with PyTorch.

    Args:
        config: A stock or plugin config with a dense box head or a query head.
        checkpoint: The detector's weights.
        out: The ONNX file to write.
        images: Images with objects, to verify the graph on. Defaults to four of the test split.
        size: A fixed input (height, width). By default both are dynamic.
        batch: A fixed batch size. By default it is dynamic.
        opset: The ONNX opset, 11 or more. Defaults to 16, or 13 on torch 1.
        cfg_options: Config overrides, as in ``--cfg-options``.

    Returns:
        The comparison with PyTorch for each verified batch.

    Raises:
        InputError: If the detector cannot be exported, or the graph disagrees with it.
    """
    require_libraries()
    _check_arguments(out, [config, checkpoint, *(images or ())], size, batch, opset)
    settings = _exportable_config(runtime.load_config(config, cfg_options))
    model = runtime.build_detector(settings, checkpoint)
    detector = _detector(model)
    names = runtime.class_names(runtime.declared_names(settings, 'test'), model, detector.bbox_head)
    examples = []
    for path in images or _test_images(settings):
        with as_input_error(f'cannot prepare the image {path}'):
            examples.append(prepared(settings, model, str(path)))
    inputs = batches.for_verification(examples, size, batch)

    with as_input_error('cannot export the network'):
        graph = traced_detector(detector, inputs[0], size is None, batch is None, opset or OPSET)
        graph = finalised(graph, metadata.build(settings, detector.bbox_head, names, size))
    with as_input_error('cannot run the graph'):
        comparisons = verify.compare(session(graph), detector, inputs)
    verify.require_agreement(comparisons)
    with atomic_write(out) as file:
        file.write(graph)
    return comparisons


def _check_arguments(
    out: Path,
    inputs: Sequence[str | Path],
    size: Sequence[int] | None,
    batch: int | None,
    opset: int | None,
) -> None:
    if min((*(size or ()), 1 if batch is None else batch)) < 1:
        raise OptionError('--size and --batch take integers from 1 up')
    if opset is not None and opset < 11:
        raise OptionError(f'--opset {opset} lacks operators that the graph needs: give 11 or more')
    if out.is_dir() or not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise InputError(f'cannot write {out}: name a file in a folder that exists and is writable')
    require_safe_output('--out', out, inputs)


def _exportable_config(config: runtime.Config) -> runtime.Config:
    """The config with the plugin's head. Raises if the detector cannot be exported."""
    settings = runtime.plain(config)
    for keys in detectors(settings.get('model')):
        if at(settings, keys).get('roi_head') or at(settings, keys).get('rpn_head'):
            raise InputError(
                "a two-stage detector is exported by mmdeploy's torch2onnx, which supports the "
                'options of a PostProc RoI head: see docs/export.md'
            )
        if at(settings, keys).get('dqs_cfg'):
            raise InputError('cannot export DDQ: its network runs NMS between its own layers')
        if at(settings, keys).get('mask_head'):
            raise InputError('cannot export masks: the graph outputs only boxes, scores and labels')
    config = runtime.to_plugin(config)
    reasons = obstacles(HeadOptions(_detector(runtime.build_detector(config)).bbox_head))
    if reasons:
        raise OptionError(f'cannot export {"; ".join(reasons)}')
    return config


def _detector(model: nn.Module) -> nn.Module:
    """The module that owns the head, which a tracker or a semi-supervised model nests."""
    if hasattr(model, 'semi_test_cfg'):
        model = getattr(model, model.semi_test_cfg.get('predict_on', 'teacher'))
    head = find_heads(model)[0]
    return next(part for part in model.modules() if getattr(part, 'bbox_head', None) is head)


def _test_images(config: runtime.Config) -> list[str]:
    try:
        paths = [sample.path for sample in runtime.Split(config, 'test').samples]
    except InputError as error:
        raise InputError(f'give --images to check the graph on, since {error}') from error
    if not paths:
        raise InputError('give --images to check the graph on, since the test split is empty')
    return paths[:: max(len(paths) // _VERIFICATION_IMAGES, 1)][:_VERIFICATION_IMAGES]
