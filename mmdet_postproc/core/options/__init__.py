"""From ``test_cfg`` to checked, immutable settings."""

from .cache import cached
from .nms import parse_nms
from .parse import parse, parse_stages
from .per_class import Classes
from .settings import HeadTraits, Limits, Options, Selection, Stages, Suppression, Voting
from .views import ViewPlan, plan_views

__all__ = [
    'Classes',
    'HeadTraits',
    'Limits',
    'Options',
    'Selection',
    'Stages',
    'Suppression',
    'ViewPlan',
    'Voting',
    'cached',
    'parse',
    'parse_nms',
    'parse_stages',
    'plan_views',
]
