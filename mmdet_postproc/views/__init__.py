"""Views of an image: its flipped or resized copies in test-time augmentation (TTA).

``plan`` decides which stages run on each view and which on the merged result, and ``merge`` maps
the views back to the image and merges them. Neither needs torch or mmdet. ``mmdet2`` and ``mmdet3``
connect them to each version's TTA interface.
"""
