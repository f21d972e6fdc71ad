"""``test_cfg.nms`` and ``postproc.class_groups``.

The only stage that is a package: ``stage`` declares it, ``config`` checks the ``nms`` dict, and
``arrays`` and ``tensors`` hold its two forms.
"""
