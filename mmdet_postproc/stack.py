"""The installed mmdet version. No other module checks it."""

import re

import mmdet

_VERSION = tuple(map(int, re.findall(r'\d+', mmdet.__version__)[:2]))
MMDET2: bool = _VERSION < (3,)

if ((2, 28) if MMDET2 else (3, 3)) > _VERSION:
    raise ImportError(
        f'mmdet_postproc needs mmdet 2.28, or 3.3 or later, and this is mmdet {mmdet.__version__}'
    )
