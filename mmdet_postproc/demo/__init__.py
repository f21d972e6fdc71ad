"""A toy detector on generated scenes, small enough to ship inside the package."""

from pathlib import Path

CONFIGS = Path(__file__).with_name('configs')
CHECKPOINT = Path(__file__).with_name('toy_fcos.pth')
