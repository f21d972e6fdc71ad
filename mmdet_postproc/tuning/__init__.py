"""Tune a detector's post-processing, from one pass of its network or from a results file.

``collect`` stores the candidates, ``search`` selects a setting by the metrics in ``score``, and
``report`` writes the result. ``tune`` and ``tune_results`` run all of these. Only ``tune`` needs
mmdet.
"""

from .api import tune, tune_results
from .apply import apply
from .collect.store import Store
from .plan import Plan, steps
from .score.trials import Trials
from .search.result import TuningResult
from .search.run import search

__all__ = [
    'Plan',
    'Store',
    'Trials',
    'TuningResult',
    'apply',
    'search',
    'steps',
    'tune',
    'tune_results',
]
