"""The parts of ``tools/benchmark.py``. The tests use its heads and scenes too."""
