"""The second stage of a two-stage detector.

The twin is the RoI head, which a config can name. mmdet's RoI heads get their detections from the
last box head, so the twin adds a mixin to that box head, which does the work.
"""
