"""Search the post-processing of a detector, from one pass of its network.

``collect`` fills a ``Store``, ``search`` reads only that, and ``outputs`` writes the result.
``tune`` does all three, and is the only one here that needs mmdet.
"""

from .api import tune
from .plan import Plan, steps
from .result import Result
from .search import search
from .store import Store
from .trials import Trials

__all__ = ['Plan', 'Result', 'Store', 'Trials', 'search', 'steps', 'tune']
