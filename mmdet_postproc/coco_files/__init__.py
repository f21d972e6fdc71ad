"""COCO's result and annotation files, as people have them. Imports no mm* package."""

from .agreement import ResultFile, check_against_results, check_against_truth
from .conventions import Conventions
from .ids import Catalog
from .results import Results, read_results, write_results
from .truth import Truth, read_truth

__all__ = [
    'Catalog',
    'Conventions',
    'ResultFile',
    'Results',
    'Truth',
    'check_against_results',
    'check_against_truth',
    'read_results',
    'read_truth',
    'write_results',
]
