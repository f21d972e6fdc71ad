"""Which mmdet is installed. No other module looks at its version."""

import mmdet

MMDET2: bool = mmdet.__version__.startswith('2.')
