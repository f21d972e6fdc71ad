"""Command-line options for reading result files, shared by several commands."""

from __future__ import annotations

import argparse

from ..coco_files import Conventions
from ..coco_files.conventions import BOX_FORMATS, CATEGORY_MAPS
from ..coco_files.gaps import MISSING_IMAGES
from ..core.config.values import refuse


def add_conventions(parser: argparse._ActionsContainer, several_files: bool = False) -> None:
    nargs, suffix = ('+', '; one for all files, or one for each') if several_files else (1, '')
    add = parser.add_argument
    add(
        '--category-map',
        nargs=nargs,
        metavar='RULE',
        help=f'remap the ids: {CATEGORY_MAPS}{suffix}',
    )
    add('--box-format', nargs=nargs, choices=BOX_FORMATS, help=f'default: xywh{suffix}')


def add_image_options(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        '--match-by-stem',
        action='store_true',
        help="an image_id without a file_name is the stem of the image's file name",
    )
    parser.add_argument(
        '--missing-images',
        choices=MISSING_IMAGES,
        help='what an image missing from a file means: the detector found nothing (empty, the '
        'default if few are missing) or was not run on it (skip)',
    )


def conventions(args: argparse.Namespace, files: int = 1) -> list[Conventions]:
    """The ``Conventions`` of each of the ``files`` result files."""

    def for_each_file(option: str, arguments: list[str] | None) -> list[str | None]:
        values: list[str | None] = [*arguments] if arguments else [None]
        if len(values) not in (1, files):
            refuse(option, arguments, f'give one for all files, or one for each of the {files}')
        return values * (files // len(values))

    maps = for_each_file('--category-map', args.category_map)
    formats = for_each_file('--box-format', args.box_format)
    by_stem = getattr(args, 'match_by_stem', False)
    return [Conventions(*pair, by_stem).checked() for pair in zip(maps, formats)]
