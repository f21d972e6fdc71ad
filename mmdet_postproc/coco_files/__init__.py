"""COCO's result and annotation files, as people have them. Imports no mm* package."""

from .ids import Catalog
from .results import Results, read_results, write_results
from .truth import Truth, read_truth

__all__ = ['Catalog', 'Results', 'Truth', 'read_results', 'read_truth', 'write_results']
