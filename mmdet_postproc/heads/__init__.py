"""Integration with mmdet's heads. Start at ``processor``, which runs one prediction."""

# Import mmdet first: a head inside its tree may import the mixins, which must be fully defined.
try:
    import mmdet.models  # noqa: F401
except AssertionError as error:  # mmdet asserts on an unsupported mmcv version
    raise ImportError(error) from error
