"""Finding an image by its file name, which tools write with or without folder and extension."""

from __future__ import annotations

from typing import Iterator, Mapping, NamedTuple

from .ids import canonical_id


class Lookup(NamedTuple):
    """The images whose file names match a query best."""

    images: list[int]
    #: Higher for more folders in common, and then for the same extension.
    closeness: tuple[int, bool]


class FileNames:
    """An index of some images' file names. Case and path separators are ignored."""

    def __init__(self, names: Mapping[int, str]) -> None:
        self._by_name: dict[tuple[tuple[str, ...], str], list[int]] = {}
        self._by_stem: dict[tuple[tuple[str, ...], int | str], list[int]] = {}
        for image, name in names.items():
            for folders, base in _suffixes(name):
                self._by_name.setdefault((folders, base), []).append(image)
                self._by_stem.setdefault((folders, canonical_id(_stem(base))), []).append(image)

    def find(self, name: str) -> Lookup:
        """Look up a path, a file name or a stem. A numeric stem may omit leading zeros."""
        for folders, base in _suffixes(name):
            if (folders, base) in self._by_name:
                return Lookup(self._by_name[folders, base], (len(folders), True))
            for stem in map(canonical_id, (base, _stem(base))):
                if (folders, stem) in self._by_stem:
                    return Lookup(self._by_stem[folders, stem], (len(folders), False))
        return Lookup([], (0, False))


def _suffixes(name: str) -> Iterator[tuple[tuple[str, ...], str]]:
    """The (folders, file name) of each suffix of a path, longest first."""
    *folders, base = name.casefold().replace('\\', '/').split('/')
    for start in range(len(folders) + 1):
        yield tuple(folders[start:]), base


def _stem(base: str) -> str:
    return base.rpartition('.')[0] or base
