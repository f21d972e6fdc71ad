"""Search the post-processing of a detector, from one pass of its network.

``collect`` fills a ``Store``, ``search`` reads only that, and ``outputs`` writes the result.
``tune`` does all three, and is the only one here that needs mmdet.
"""

from .api import tune
from .collect.store import Store
from .plan import Plan, steps
from .score.trials import Trials
from .search.result import Result
from .search.run import search

__all__ = ['Plan', 'Result', 'Store', 'Trials', 'search', 'steps', 'tune']
