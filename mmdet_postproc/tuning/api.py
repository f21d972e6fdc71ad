"""The entry points: collect the candidates, search, and write the results."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Callable

import numpy as np
from tqdm import tqdm

from .. import coco_files, runtime
from ..coco_files.gaps import MISSING_IMAGES
from ..core.config import values
from ..core.options import parse
from ..errors import InputError
from ..extras import import_extra
from ..runtime.common import COCO_METRIC, OBJECT
from ..runtime.names import require_writable
from .apply import record_for_apply
from .collect import results_file
from .plan import Plan, require_exportable_start
from .report import configs, outputs
from .score.coco_rules import LVIS_RULES, CocoRules
from .score.trials import Setting, Trials
from .search.folds import require_enough
from .search.result import TuningResult
from .search.run import expected_passes, search
from .search.targets import class_targets
from .work_dir import claimed

if TYPE_CHECKING:
    from .collect.network import Network

_BOXES_ONLY = 'This tunes and scores boxes. Masks follow their boxes, and are not scored here.'


def tune(
    config: str | Path,
    checkpoint: str | Path,
    work_dir: str | Path,
    plan: Plan | None = None,
    *,
    split: str = 'val',
    cfg_options: Mapping[str, object] | None = None,
    store: str | Path | None = None,
    launcher: str = 'none',
    progress: bool = True,
) -> TuningResult | None:
    """Tune a detector's post-processing, as ``mmdet-postproc tune`` does.

    Args:
        config: The path of a stock or plugin config.
        checkpoint: The path of its weights.
        work_dir: Receives the candidate store, ``tuned.py`` and the report.
        plan: The options of the search. The default optimises thresholds for F1.
        split: ``'val'`` or ``'test'``.
        cfg_options: Config overrides, as in mmdet's ``tools/test.py``.
        store: Another run's folder, from which to read the candidates.
        launcher: ``'none'``, or ``'pytorch'`` under torchrun.
        progress: Whether to show progress bars.

    Returns:
        The result of the search, or None on ranks other than 0.
    """
    from ..runtime.ranks import launched
    from .collect.identity import copies_of
    from .collect.network import Network

    plan, work_dir = plan or Plan(), Path(work_dir)
    values.choice('split', split, ('val', 'test'))
    _import_extras()
    with contextlib.ExitStack() as claim:
        with launched(launcher) as ranks:
            # Validate everything that does not need predictions before running the network.
            network = Network(config, checkpoint, split, cfg_options, plan.class_options)
            data, rules = network.data, CocoRules.of_mmdet(network.data.evaluator_options)
            config_text = functools.partial(configs.whole_config, network.settings, network.place)
            config_text(network.start)
            start, copies = parse(network.start, network.traits), copies_of(data)
            reported = start.stages.reported_labels(len(network.class_names))
            class_targets(plan, network.class_names, reported)
            require_exportable_start(plan, start)
            require_enough(_distinct_with_objects(data, copies, reported), plan.folds)
            if ranks.rank == 0:
                inputs = [checkpoint, *network.config_files, *data.annotation_files]
                claim.enter_context(claimed(work_dir, inputs))
            ranks.wait()
            candidates = network.store(work_dir / 'store', store, ranks, progress)
        if ranks.rank > 0:
            return None
        origin = outputs.Origin(
            dict(config=str(config), checkpoint=str(checkpoint), split=split),
            dict(store=str(candidates.folder.resolve())),
            config_text,
            [sample.path for sample in data.samples],
        )
        rules = LVIS_RULES if network.is_federated else rules
        shards = network.annotated(candidates)
        trials = Trials(shards, network.traits, network.start, rules, copies=copies)
        notes = list(_notes(network))
        if network.has_masks:
            notes.append(_BOXES_ONLY)
        result = _search_and_write(trials, plan, work_dir, origin, notes, progress)

    heading = '# The same in a config whose _base_ is the one that you tuned:'
    if network.is_pure_python:
        heading = '# The changes to make in your pure-Python config, which cannot be a _base_:'
    settings = functools.partial(configs.replaced, network.settings, network.place)
    result.changed_lines.update(_changed_lines(result, network.given_settings, settings, heading))
    return result


def tune_results(
    results: str | Path,
    ann: str | Path,
    work_dir: str | Path,
    plan: Plan | None = None,
    *,
    images: str | Path | None = None,
    category_map: str | None = None,
    box_format: str | None = None,
    match_by_stem: bool = False,
    missing_images: str | None = None,
    progress: bool = True,
) -> TuningResult:
    """Tune on a COCO results file, as ``mmdet-postproc tune --results`` does. It needs no mmdet.

    Args:
        results: The path of the detections, in COCO's results format.
        ann: The path of the COCO annotation file.
        work_dir: Receives ``tuned.py``, the report, and the settings for ``apply``.
        plan: The options of the search. The default optimises thresholds for F1.
        images: The folder of the image files, for the report's pictures.
        category_map: How the file's category ids map to the annotations', as in ``--category-map``.
        box_format: The file's box format, as in ``--box-format``. The default is ``'xywh'``.
        match_by_stem: Whether to match images by the stems of their file names.
        missing_images: How to treat images without detections, as in ``--missing-images``.
        progress: Whether to show a progress bar.

    Returns:
        The result of the search.
    """
    plan, work_dir = plan or Plan(), Path(work_dir)
    conventions = coco_files.Conventions(category_map, box_format, match_by_stem).checked()
    if missing_images is not None:
        values.choice('missing_images', missing_images, MISSING_IMAGES)
    _import_extras()
    if images is not None and not os.path.isdir(images):
        raise InputError(f'--images {images} is not a folder')
    with claimed(work_dir, [results, ann]):
        truth = coco_files.read_truth(Path(ann))
        require_writable(truth.class_names, str(ann))
        detections = coco_files.read_results(Path(results), truth.catalog, conventions)
        if len(detections.scores) == 0:
            raise InputError(f'{results} has no detections')
        file = coco_files.ResultFile(Path(results), detections, conventions)
        notes = [f'{warning}.' for warning in coco_files.check_against_truth(file, truth)]
        image_ids = results_file.scored_images(file, truth, missing_images)
        with_objects = np.intersect1d(truth.images[~truth.crowds], image_ids)
        require_enough(len(with_objects), plan.folds)
        folder = Path(ann).parent if images is None else images
        origin = outputs.Origin(
            dict(results=str(results), ann=str(ann)),
            record_for_apply(file, truth),
            configs.lines_to_paste,
            [os.path.join(folder, truth.catalog.images.names.get(n, '')) for n in image_ids],
        )
        notes += _file_notes(detections, truth, image_ids)
        trials = results_file.trials_of(detections, truth, image_ids, plan.class_options)
        class_targets(plan, trials.class_names, trials.reported_labels)
        result = _search_and_write(trials, plan, work_dir, origin, notes, progress)

    heading = (
        '# For an mmdet config; `mmdet-postproc apply` applies the same to another results file.\n'
        + configs.TWO_STAGE_HINT
    )
    result.changed_lines.update(_changed_lines(result, {}, configs.for_results, heading))
    return result


def _distinct_with_objects(data: runtime.Split, copies: np.ndarray, reported: np.ndarray) -> int:
    truths = (sample.truth for sample in data.samples)
    has_objects = [OBJECT in truth.kinds[reported[truth.labels] >= 0] for truth in truths]
    return len(np.unique(copies[has_objects]))


def _changed_lines(
    result: TuningResult,
    original: Mapping[str, object],
    settings: Callable[[Setting], Mapping[str, object]],
    heading: str,
) -> Iterator[tuple[str, str]]:
    """Yield each config's name and changed lines. ``settings`` wraps a ``test_cfg`` in a config."""
    tuned = settings(result.test_cfg)
    changes = {'tuned.py': (heading, configs.changed_lines(original, tuned))}
    if result.operating_point is not None:
        lines = configs.changed_lines(tuned, settings(result.operating_point.test_cfg))
        changes['operating_point.py'] = '# On top of the lines above:', lines
    return ((name, f'{comment}\n{lines}') for name, (comment, lines) in changes.items() if lines)


def _import_extras() -> None:
    for name in ('jinja2', 'PIL'):
        import_extra(name)


def _search_and_write(
    trials: Trials,
    plan: Plan,
    work_dir: Path,
    origin: outputs.Origin,
    notes: Iterable[str],
    progress: bool,
) -> TuningResult:
    style = dict(desc='Searching', unit='setting', smoothing=0, disable=not progress)
    with tqdm(total=expected_passes(trials, plan), **style) as bar:

        def advance() -> None:
            if bar.n + 1 >= bar.total:  # the local search may exceed the estimate
                bar.total += bar.total // 5
            bar.update()

        trials.after_pass = advance
        result = search(trials, plan)
        trials.after_pass, bar.total = lambda: None, bar.n
    result.notes.extend(notes)
    outputs.write(work_dir, result, origin)
    return result


def _notes(network: Network) -> Iterator[str]:
    settings, data = network.settings, network.data
    if data.is_test:
        yield (
            "These images are also the config's test split, so a score from tools/test.py on it "
            'is optimistic.'
        )
    if settings.get('tta_model'):
        yield (
            'The config has a tta_model, but this was tuned without test-time augmentation (TTA), '
            'as tools/test.py runs without --tta. For TTA, write its results to a file and run '
            'tune --results on that.'
        )
    if data.evaluator not in (COCO_METRIC, '') and not network.is_federated:
        yield f"The config scores with {data.evaluator}. mAP and AP50 here follow COCO's rules."


def _file_notes(
    detections: coco_files.Results, truth: coco_files.AnnotationFile, image_ids: Sequence[int]
) -> Iterator[str]:
    missing = len(np.setdiff1d(np.intersect1d(truth.images, image_ids), detections.images))
    if missing:
        yield (
            f'The results have no detection in {missing:,} of the {len(np.unique(truth.images)):,} '
            'annotated images, whose objects count as missed. If the detector was not run on them, '
            'give --missing-images skip.'
        )
    if len(image_ids) < truth.image_count:
        yield f'{truth.image_count - len(image_ids):,} images without a detection were skipped.'
    unknown = np.count_nonzero(detections.categories >= len(truth.class_names))
    if unknown:
        yield f'{unknown:,} detections were ignored: the annotations lack their categories.'
