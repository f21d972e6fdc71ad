"""From a network or a results file to the files in the work folder."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from .. import coco_files, runtime
from ..coco_map import import_extra
from ..core.options import HeadTraits, parse, values
from ..errors import InputError
from ..runtime.common import COCO_METRIC, OBJECT
from .collect import results_file
from .plan import Plan, require_exportable_start
from .report import configs, outputs
from .score.coco_rules import CocoRules
from .score.trials import Trials
from .search.folds import require_enough
from .search.promise import class_targets
from .search.result import Result
from .search.run import expected_passes, search
from .work_dir import claimed

_BOXES_ONLY = 'This tunes and scores boxes. Masks follow their boxes, and are not scored here.'


def tune(
    config: str | Path,
    checkpoint: str | Path,
    work_dir: str | Path,
    plan: Plan | None = None,
    *,
    split: str = 'val',
    cfg_options: Mapping[str, Any] | None = None,
    store: str | Path | None = None,
    launcher: str = 'none',
    progress: bool = True,
) -> Result | None:
    """Do what ``mmdet-postproc tune`` does. Under a launcher, ranks but the first return None."""
    from ..runtime.ranks import launched
    from .collect.network import Network

    plan, work_dir = plan or Plan(), Path(work_dir)
    values.choice('split', split, ('val', 'test'))
    _import_extras()
    with contextlib.ExitStack() as claim:
        with launched(launcher) as ranks:
            # Whatever can fail without the network does so before it runs.
            network = Network(config, checkpoint, split, cfg_options)
            data, rules = network.data, CocoRules.of_mmdet(network.data.evaluator_options)
            config_text = functools.partial(configs.whole_config, network.settings, network.place)
            config_text(network.start)
            class_targets(plan, network.class_names)
            require_exportable_start(plan, parse(network.start, network.traits))
            require_enough(sum(OBJECT in sample.truth.kinds for sample in data.samples), plan.folds)
            if ranks.rank == 0:
                inputs = [checkpoint, *network.config_files, *data.annotation_files]
                claim.enter_context(claimed(work_dir, inputs))
            ranks.wait()
            found = network.store(work_dir / 'store', store, ranks, progress)
        if ranks.rank > 0:
            return None
        origin = outputs.Origin(
            dict(config=str(config), checkpoint=str(checkpoint), split=split),
            dict(store=str(found.folder.resolve())),
            config_text,
            [sample.path for sample in data.samples],
        )
        trials = Trials(found, network.traits, network.start, rules)
        notes = [*_notes(network.settings, data), *[_BOXES_ONLY] * network.has_masks]
        return _search_and_write(trials, plan, work_dir, origin, notes, progress)


def tune_results(
    results: str | Path,
    ann: str | Path,
    work_dir: str | Path,
    plan: Plan | None = None,
    *,
    images: str | Path | None = None,
    progress: bool = True,
) -> Result:
    """Do what ``mmdet-postproc tune --results`` does. It needs no mm* package."""
    plan, work_dir = plan or Plan(), Path(work_dir)
    _import_extras()
    if images is not None and not os.path.isdir(images):
        raise InputError(f'--images {images} is not a folder')
    with claimed(work_dir, [results, ann]):
        truth = coco_files.read_truth(Path(ann))
        found = coco_files.read_results(Path(results), truth.catalog)
        truth.check(Path(results), found)
        require_enough(len(np.unique(truth.images[~truth.crowds])), plan.folds)
        if len(found.scores) == 0:
            raise InputError(f'{results} has no detections')
        files = (truth.catalog.images.names.get(n, '') for n in range(truth.image_count))
        origin = outputs.Origin(
            dict(results=str(results), ann=str(ann)),
            results_file.categories_of(truth),
            configs.lines_to_paste,
            [os.path.join(Path(ann).parent if images is None else images, name) for name in files],
        )
        notes = list(_file_notes(found, truth))
        shards = results_file.shards_of(found, truth)
        trials = Trials(shards, HeadTraits(), dict(nms=None), finished=True)
        return _search_and_write(trials, plan, work_dir, origin, notes, progress)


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
) -> Result:
    style = dict(desc='Searching', unit='setting', smoothing=0, disable=not progress)
    with tqdm(total=expected_passes(trials, plan), **style) as bar:

        def advance() -> None:
            if bar.n + 1 >= bar.total:  # a climb may be longer than most
                bar.total += bar.total // 5
            bar.update()

        trials.after_pass = advance
        result = search(trials, plan)
        trials.after_pass, bar.total = lambda: None, bar.n
    result.notes.extend(notes)
    outputs.write(work_dir, result, origin)
    return result


def _notes(settings: Mapping[str, Any], data: runtime.Split) -> Iterator[str]:
    if data.is_test:
        yield (
            "These images are also the config's test split, so a score from tools/test.py on it "
            'is a fitted one.'
        )
    if settings.get('tta_model'):
        yield (
            'The config has a tta_model, but this was tuned without test-time augmentation (TTA), '
            'as tools/test.py runs without --tta. For TTA, write its results to a file and run '
            'tune --results on that.'
        )
    if data.evaluator not in (COCO_METRIC, ''):
        yield f"The config scores with {data.evaluator}. mAP and AP50 here follow COCO's rules."


def _file_notes(found: coco_files.Results, truth: coco_files.Truth) -> Iterator[str]:
    bare = len(np.setdiff1d(truth.images, found.images))
    if bare:
        yield (
            f'The results have no detection in {bare:,} of the {len(np.unique(truth.images)):,} '
            'annotated images, whose objects count as missed.'
        )
    strangers = np.count_nonzero(found.categories >= len(truth.class_names))
    if strangers:
        yield f'{strangers:,} detections are of categories that the annotations lack: left out.'
