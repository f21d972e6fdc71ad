"""Search the post-processing of a detector, from one pass of its network or a results file.

``collect`` makes the shards of candidates, ``search`` tries settings on them with the help of
``score``, and ``report`` writes the result. ``tune`` and ``tune_results`` do all three. Only
``tune`` needs mmdet.
"""

from .api import tune, tune_results
from .apply import apply
from .collect.store import Store
from .plan import Plan, steps
from .score.trials import Trials
from .search.result import Result
from .search.run import search

__all__ = ['Plan', 'Result', 'Store', 'Trials', 'apply', 'search', 'steps', 'tune', 'tune_results']
