"""mmdet's own formats for results. ``mmdet2`` and ``mmdet3`` have the same functions."""
