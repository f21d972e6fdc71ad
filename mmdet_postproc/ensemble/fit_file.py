"""The file that carries a fit from labelled images to others."""

from __future__ import annotations

import itertools
import json
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from ..coco_files import Results
from ..core.config import values
from ..core.stages.calibration import parse_score_map
from ..errors import InputError
from ..files import atomic_write
from .fusion import Member

_VERSION = 1
_QUANTILES = np.linspace(0.1, 0.9, 9)
#: Two files are in the wrong order if their scores are this many times nearer to each other's.
_CLEARLY_NEARER = 3


class SavedFit(NamedTuple):
    path: Path
    members: list[Member]
    #: The files that it was fitted to, and the deciles of their scores.
    files: list[str]
    deciles: np.ndarray

    def check_order(self, paths: Sequence[Path], models: Sequence[Results]) -> None:
        """Refuse files whose names or scores show that they have changed places."""
        deciles = np.array([_deciles(model) for model in models])
        gaps = np.abs(deciles[:, None] - self.deciles[None]).mean(2)
        for a, b in itertools.combinations(range(len(paths)), 2):
            names, fitted = (paths[a].name, paths[b].name), (self.files[a], self.files[b])
            by_name = names == fitted[::-1] and names != fitted
            by_scores = _CLEARLY_NEARER * (gaps[a, b] + gaps[b, a]) < gaps[a, a] + gaps[b, b]
            if by_name or (by_scores and names != fitted):
                raise InputError(
                    f'{paths[a]} and {paths[b]} seem to have changed places: give the files in '
                    f'the order of {self.path}, which is {", ".join(self.files)}'
                )


def save_fit(
    path: Path,
    members: Sequence[Member],
    paths: Sequence[Path],
    models: Sequence[Results],
    options: Mapping[str, Any],
) -> None:
    """``options`` are those that the fit depends on."""
    files = [
        dict(name=each.name, **member._asdict(), score_deciles=_deciles(model))
        for each, member, model in zip(paths, members, models)
    ]
    lines = ',\n  '.join(map(json.dumps, files))
    text = (
        f'{{"version": {_VERSION}, "options": {json.dumps(options)}, "files": [\n  {lines}\n]}}\n'
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(text.encode())


def load_fit(path: Path, count: int, options: Mapping[str, Any]) -> SavedFit:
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
