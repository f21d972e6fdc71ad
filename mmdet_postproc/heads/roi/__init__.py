"""The second stage of a two-stage detector.

The twin is the RoI head, which a config can name. The work happens in its last box head, which
mmdet's RoI heads all ask for the detections, and which the RoI head gives a mixin of its own.
"""
