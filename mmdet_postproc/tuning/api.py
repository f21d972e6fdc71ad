"""From a config and a checkpoint to the files in the work folder."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .. import runtime
from ..coco_map import import_extra
from ..core.options import values
from ..errors import InputError
from ..runtime.common import OBJECT
from .plan import Plan
from .report import outputs
from .score.trials import Trials
from .search.folds import require_enough
from .search.result import Result
from .search.run import search


def tune(
    config: str | Path,
    checkpoint: str | Path,
    work_dir: str | Path,
    plan: Plan | None = None,
    *,
    split: str = 'val',
    cfg_options: Mapping[str, Any] | None = None,
    launcher: str = 'none',
    progress: bool = True,
) -> Result | None:
    """Do what ``mmdet-postproc tune`` does. Under a launcher, ranks but the first return None."""
    from ..heads.processor import PostProcessor
    from ..runtime.ranks import launched
    from .collect.network import collect

    plan, work_dir = plan or Plan(), Path(work_dir)
    values.choice('split', split, ('val', 'test'))
    # Whatever can fail without the network does so before it runs.
    import_extra('faster_coco_eval')
    import_extra('jinja2')
    with launched(launcher) as ranks:
        with runtime.quiet():
            plugin = runtime.to_plugin(runtime.load_config(config, cfg_options))
            detector = runtime.build_detector(plugin, checkpoint)
            data = runtime.Split(plugin, split)
        settings = runtime.plain(plugin)
        start = settings['model'].get('test_cfg')
        if not start or getattr(getattr(detector, 'bbox_head', None), 'test_cfg', None) != start:
            raise InputError('tune needs a model.test_cfg that the detector hands to its bbox_head')
        outputs.config_text(settings)
        # A config's text names each file that it was merged from, on a line of its own.
        inputs = [config, checkpoint, *plugin.text.splitlines(), *data.annotation_files]
        outputs.protect(work_dir, inputs)
        require_enough(sum(OBJECT in sample.truth.kinds for sample in data.samples), plan.folds)
        store = collect(plugin, detector, data, work_dir / 'store', ranks, progress)
    if ranks.rank > 0:
        return None

    trials = Trials(store, PostProcessor(detector.bbox_head).traits(), start)
    with tqdm(desc='Searching', unit=' settings', disable=not progress) as counter:
        trials.after_pass = counter.update
        result = search(trials, plan)
    if data.is_test:
        result.notes.append(
            "These images are also the config's test split, so a score from tools/test.py on it "
            'is a fitted one.'
        )
    origin = dict(config=str(config), checkpoint=str(checkpoint), split=split)
    outputs.write(work_dir, result, settings, origin)
    return result
