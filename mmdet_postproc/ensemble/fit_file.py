"""Saving a fit, and loading it for images without labels."""

from __future__ import annotations

import itertools
import json
from pathlib import Path
from typing import Mapping, NamedTuple, Sequence

import numpy as np

from ..coco_files import Results
from ..core.config import values
from ..core.stages.calibration import parse_score_map
from ..errors import InputError
from ..files import atomic_write
from .fusion import Member

_VERSION = 1
_QUANTILES = np.linspace(0.1, 0.9, 9)
#: Two files count as swapped if swapping them makes their score deciles this many times closer.
_SWAP_RATIO = 3


class SavedFit(NamedTuple):
    path: Path
    members: list[Member]
    #: The files that it was fitted to, and the deciles of their scores.
    files: list[str]
    deciles: np.ndarray

    def check_order(self, paths: Sequence[Path], models: Sequence[Results]) -> None:
        """Raise ``InputError`` if the names or the scores show that two files are swapped."""
        deciles = np.array([_deciles(model) for model in models])
        gaps = np.abs(deciles[:, None] - self.deciles[None]).mean(2)
        for a, b in itertools.combinations(range(len(paths)), 2):
            names, fitted = (paths[a].name, paths[b].name), (self.files[a], self.files[b])
            by_name = names == fitted[::-1] and names != fitted
            by_scores = _SWAP_RATIO * (gaps[a, b] + gaps[b, a]) < gaps[a, a] + gaps[b, b]
            if by_name or (by_scores and names != fitted):
                raise InputError(
                    f'{paths[a]} and {paths[b]} seem to be swapped: give the files in '
                    f'the order of {self.path}, which is {", ".join(self.files)}'
                )


def save_fit(
    path: Path,
    members: Sequence[Member],
    paths: Sequence[Path],
    models: Sequence[Results],
    options: Mapping[str, object],
) -> None:
    """Write a fit as JSON. ``options`` are the command's options that it depends on."""
    files = [
        dict(name=source.name, **member._asdict(), score_deciles=_deciles(model))
        for source, member, model in zip(paths, members, models)
    ]
    lines = ',\n  '.join(map(json.dumps, files))
    text = (
        f'{{"version": {_VERSION}, "options": {json.dumps(options)}, "files": [\n  {lines}\n]}}\n'
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(text.encode())


def load_fit(path: Path, count: int, options: Mapping[str, object]) -> SavedFit:
    """Read a fit, and check that it is for ``count`` files and the same ``options``."""
    try:
        saved = json.loads(path.read_bytes())
        version, fitted_with, files = saved['version'], saved['options'], saved['files']
        names = [str(file['name']) for file in files]
        members = [Member(file['weight'], file['calibration'] or ()) for file in files]
        deciles = np.array([file['score_deciles'] for file in files], np.float64)
        deciles = deciles.reshape(len(files), len(_QUANTILES))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f'{path} was not written by ensemble --save-fit ({error!r:.80})') from None
    if version != _VERSION:
        raise InputError(f'{path} has the format version {version!r}; this one reads {_VERSION}')
    if len(files) != count:
        raise InputError(f'{path} is for {len(files)} files ({", ".join(names)}), not for {count}')
    if fitted_with != options:
        raise InputError(f'{path} was fitted with {fitted_with}, not {options}: give those options')
    values.weights(f'{path}: weight', [member.weight for member in members], count)
    for member in members:
        parse_score_map(f'{path}: calibration', member.calibration)
    return SavedFit(path, members, names, deciles)


def _deciles(model: Results) -> list[float]:
    scores = model.scores[np.isfinite(model.scores)]
    return np.quantile(scores if len(scores) else [0], _QUANTILES).round(4).tolist()
