"""``test_cfg.nms`` and ``postproc.class_groups``.

The one stage that takes a package: ``stage`` declares it, ``config`` checks the ``nms`` dict, and
``arrays`` and ``tensors`` hold its two forms.
"""
