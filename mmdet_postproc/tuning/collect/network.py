"""Building a config's detector and split, and running the network once to fill a store."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ... import runtime
from ...core.geometry import Geometry
from ...errors import InputError
from ...files import drop_partial_files
from ...heads.capture import find_heads, refines_detections
from ...heads.head_options import HeadOptions
from ...runtime.common import ANY_CLASS, OBJECT
from ...runtime.names import require_writable
from ...runtime.ranks import Ranks
from ...runtime.sites import at
from .. import refinement
from ..work_dir import in_units, require_room
from .freshness import are_close, batches_to_check
from .identity import sources_of
from .probe import CandidateProbe
from .reuse import finished_store, stores_of_tuned_configs
from .shards import SHARD_IMAGES, Image, Manifest, Shards, ranks_by_id
from .store import Store


class Network:
    """A config's detector and data split.

    The constructor raises every error that can be detected without running the network.

    Args:
        config: The path of a stock or plugin config.
        checkpoint: The path of the weights.
        split: ``'val'`` or ``'test'``.
        options: Config overrides, as in ``--cfg-options``.
        postproc: Keys to set in the ``postproc`` of the head that is tuned.
    """

    def __init__(
        self,
        config: str | Path,
        checkpoint: str | Path,
        split: str,
        options: Mapping[str, object] | None,
        postproc: Mapping[str, object],
    ) -> None:
        with runtime.quiet():
            user_config = runtime.load_config(config, options)
            plugin = runtime.to_plugin(user_config)
            #: The keys that lead from the top of the config to the ``test_cfg`` to tune.
            self.place = runtime.head_site(plugin).test_cfg
            self.data = runtime.Split(plugin, split)
            if postproc:
                test_cfg = self._test_cfg(plugin)
                test_cfg['postproc'] = {**(test_cfg.get('postproc') or {}), **postproc}
            _add_class_names(self._test_cfg(plugin), self.data.class_names)
            self._detector = runtime.build_detector(plugin, checkpoint)
        #: The config with the plugin's heads, and the user's original config.
        self.settings, self.given_settings = runtime.plain(plugin), runtime.plain(user_config)
        self.is_pure_python = runtime.is_pure_python(user_config)
        self.start = self._test_cfg(self.settings)
        head = next(iter(find_heads(self._detector)), None)
        if head is None or not self.start or head.test_cfg != self.start:
            raise InputError(
                f'tune needs a {".".join(self.place)} that the detector passes to its head'
            )
        self._head_options = HeadOptions(head)
        self.traits = self._head_options.traits()
        if self.traits.cfg_defaults and 'max_per_img' not in self.start:
            raise InputError(f'tune needs a max_per_img in {".".join(self.place)} for this head')
        if refines_detections(self._detector):
            refinement.require_unmoved(self._head_options.options().stages)
        self.has_masks = any(getattr(part, 'with_mask', False) for part in self._detector.modules())
        by_prompt = self._head_options.family.takes_classes_from_prompt
        self.class_names = _class_names(
            self.data, len(self.data.class_names) if by_prompt else head.num_classes
        )
        require_writable(self.class_names, 'the data set')
        runtime.class_names(self.data.class_names, self._detector, head)
        self.is_federated = any(sample.verified is not None for sample in self.data.samples)
        self._has_padded_sizes = False
        # A config's text names each file that it was merged from, on a line of its own.
        paths = (config, *plugin.text.splitlines())
        self.config_files = [Path(path) for path in paths if os.path.isfile(path)]

    def _test_cfg(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return at(settings, self.place[:-1]).get(self.place[-1]) or {}

    def store(self, folder: Path, other: str | Path | None, ranks: Ranks, progress: bool) -> Store:
        """Return a complete store.

        This is ``other`` if given, else the store that the config was tuned from, else the one in
        ``folder``, which is collected or resumed.
        """
        batch, images = self.data.batch_size, len(self.data.samples)
        # Whole batches, as padding makes an image's outputs depend on the others in its batch.
        shard_size = max(SHARD_IMAGES // batch, 1) * batch
        options = self._head_options.options()
        manifests = [
            Manifest(source, self.class_names, images, shard_size)
            for source in sources_of(self.settings, self.place, self._detector, self.data, options)
        ]
        store = None
        if other is not None:
            store = finished_store(Path(other), manifests)
            self._require_current(store, ranks)
        elif not folder.exists():
            reusable = stores_of_tuned_configs(self.config_files, manifests)
            store = next(
                (candidate for candidate in reusable if self._is_current(candidate, ranks)), None
            )
        ranks.wait()  # all ranks must have decided before one creates the folder
        if store is None:
            store = Store.prepare(folder, *manifests)
            self._require_current(store, ranks)
            self._collect(store, ranks, progress)
        return store

    def annotated(self, store: Store) -> Shards:
        """Add what only the data set has: federated labels, and unpadded image sizes."""
        samples = self.data.samples
        if not (self._has_padded_sizes or self.is_federated):
            return store

        def annotate(index: int, image: Image) -> Image:
            if self._has_padded_sizes:
                sized = image.candidates.with_geometry(Geometry(samples[index].size))
                image = image._replace(candidates=sized)
            return image.federated(samples[index].verified)

        return store.mapped(annotate)

    def _require_current(self, store: Store, ranks: Ranks) -> None:
        if not self._is_current(store, ranks):
            raise InputError(
                f'the detector no longer predicts the candidates in the store {store.folder}: its '
                'code has changed, or its test pipeline is random. Choose another --work-dir, or '
                'delete the store'
            )

    def _is_current(self, store: Store, ranks: Ranks) -> bool:
        """Predict a few images again, since no digest covers the code of a user's modules."""
        batches = batches_to_check(store, self.data.batch_size)
        indices = [index for batch in batches for index in batch]
        has_padded_sizes = False
        for index, image in zip(indices, self._predict(indices, ranks)):
            stored, new = store.image(index).candidates, image.candidates
            if not are_close(stored, new):
                return False
            sizes = stored.geometry.original_size, new.geometry.original_size
            if None not in sizes:
                has_padded_sizes |= not np.allclose(*sizes, atol=0.1)
        self._has_padded_sizes = has_padded_sizes
        return True

    def _collect(self, store: Store, ranks: Ranks, progress: bool) -> None:
        """Predict the missing shards. The store is complete when this returns on any rank."""
        missing = store.missing()
        ranks.wait()  # no rank may write before all have listed the missing shards
        assigned = missing[ranks.rank :: ranks.size]
        if assigned:
            indices = [index for shard in assigned for index in store.images_of(shard)]
            title = f'Collecting on each of {ranks.size} ranks' if ranks.size > 1 else 'Collecting'
            is_silent = ranks.rank > 0 or not progress
            with tqdm(desc=title, total=len(indices), unit='image', disable=is_silent) as bar:
                images = self._predict(indices, ranks)
                for shard in assigned:
                    collected = []
                    for image in itertools.islice(images, len(store.images_of(shard))):
                        collected.append(image)
                        bar.update()
                    if shard == missing[0]:
                        _check_disk_space(store, collected, missing, is_silent)
                    store.write(shard, collected)
        ranks.wait()
        if ranks.rank == 0:
            drop_partial_files(store.folder)

    def _predict(self, indices: Sequence[int], ranks: Ranks) -> Iterator[Image]:
        samples, probe, done = self.data.samples, CandidateProbe(self._detector), 0
        order = ranks_by_id([sample.coco_id for sample in samples])
        for results in probe.captured(self.data.predict(self._detector, indices, ranks.device)):
            batch = indices[done : done + len(results)]
            truths, candidates = [samples[i].truth for i in batch], probe.candidates(results)
            fates = probe.fates(candidates, truths)
            yield from map(Image, candidates, truths, fates, (order[index] for index in batch))
            done += len(results)


def _add_class_names(test_cfg: dict[str, Any], names: Sequence[str]) -> None:
    """Default ``postproc.class_names`` to the data set's, so that options can use names."""
    postproc = test_cfg.get('postproc')
    if names and postproc and isinstance(postproc, dict) and postproc.get('class_names') is None:
        postproc['class_names'] = list(names)


def _check_disk_space(
    store: Store, first: Sequence[Image], missing: Sequence[int], is_silent: bool
) -> None:
    """Estimate the store's size from its first images, before any is written."""
    bytes_per_image = np.mean([image.nbytes for image in first])
    if not is_silent:
        size = in_units(bytes_per_image * store.manifest.images)
        tqdm.write(f'The store will take about {size} in {store.folder}', sys.stderr)
    require_room(
        store.folder, bytes_per_image * sum(len(store.images_of(shard)) for shard in missing)
    )


def _class_names(split: runtime.Split, classes: int) -> list[str]:
    """The class names, after validating the ground truth against the head's class count."""
    names = list(split.class_names or map(str, range(classes)))
    if len(names) != classes:
        raise InputError(f'the head has {classes} classes, but the data set has {len(names)}')
    for path, (boxes, labels, kinds), *_ in split.samples:
        min_label = np.where(kinds == OBJECT, 0, ANY_CLASS)
        if not (np.isfinite(boxes).all() and ((min_label <= labels) & (labels < classes)).all()):
            raise InputError(
                f'the ground truth of {path} needs finite boxes and labels from 0 to {classes - 1}'
            )
    return names
