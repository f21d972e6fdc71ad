"""The plugin inside mmdet. ``processor`` follows one prediction from top to bottom."""

# First, because a head inside mmdet's tree may import the mixins, and must find none half defined.
try:
    import mmdet.models  # noqa: F401
except AssertionError as error:  # how mmdet refuses a version of mmcv
    raise ImportError(error) from error
