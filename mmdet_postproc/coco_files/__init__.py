"""Reading, validating and writing COCO result and annotation files. Imports no mm* package."""

from .agreement import ResultFile, check_against_results, check_against_truth
from .conventions import Conventions
from .ids import Catalog
from .results import Results, read_results, write_results
from .truth import AnnotationFile, read_truth

__all__ = [
    'AnnotationFile',
    'Catalog',
    'Conventions',
    'ResultFile',
    'Results',
    'check_against_results',
    'check_against_truth',
    'read_results',
    'read_truth',
    'write_results',
]
