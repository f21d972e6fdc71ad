"""Resolve a head's options from its class and its ``test_cfg``."""

from __future__ import annotations

from typing import Any, Callable, Mapping

from torch import nn

from ..core.config.cache import cached
from ..core.config.traits import HeadTraits
from ..core.options import Options, parse
from ..views.plan import ViewPlan, plan_views
from .declarations import Declarations

#: The mixins' methods. Any other function under one of their names is an override.
PLUGIN_METHODS: set[Callable[..., object]] = set()


class HeadOptions:
    """A stateless view of a head's options, cheap to create whenever needed.

    Args:
        head: A head with one of the plugin's mixins.
    """

    def __init__(self, head: nn.Module) -> None:
        self.head, self.profile = head, head.postproc_profile
        self.family = self.profile.family(head)

    def traits(self, stock: bool = False, **seen: Any) -> HeadTraits:
        """Return the head's default behaviour for keys that the config omits.

        Args:
            stock: Ignore ``postproc_defaults``, to describe the stock base class.
            **seen: ``HeadTraits`` fields observed during a prediction.
        """
        fields = {**self.profile.traits, **self.family.instance_traits(), **seen}
        if self.profile.defaults and not stock:
            fields.update(self.profile.defaults, declared=frozenset(self.profile.defaults))
        return HeadTraits(**fields)

    def cfg(self, given: Mapping[str, Any] | None = None) -> Any:
        """Return the config passed to a call, or else the head's current ``test_cfg``."""
        return getattr(self.head, 'test_cfg', None) if given is None else given

    def options(self, cfg: Mapping[str, Any] | None = None, **seen: Any) -> Options:
        """Parse and validate the options. The arguments are those of ``cfg`` and ``traits``."""
        return cached(parse, self.cfg(cfg), self.traits(**seen))

    def view_plan(self, tta_cfg: Mapping[str, Any] | None, key: str) -> ViewPlan:
        """Plan the stages for test-time augmentation. ``key`` names ``tta_cfg`` in errors."""
        return cached(plan_views, (self.cfg(), tta_cfg), self.traits(), key)

    def check(self) -> None:
        """Raise an ``OptionError`` for anything wrong in ``test_cfg``."""
        self.options()
        if 'tta_cfg' in (self.cfg() or {}):
            self.view_plan(self.cfg()['tta_cfg'], 'test_cfg.tta_cfg')

    def is_overridden(self, hook: str) -> bool:
        """Return whether a subclass or a patch has replaced the mixin's ``hook``."""
        return getattr(getattr(self.head, hook), '__func__', None) not in PLUGIN_METHODS

    def has_custom_decoding(self) -> bool:
        """Whether the head's class overrides ``postproc_decode``."""
        method = getattr(self.head.postproc_decode, '__func__', None)
        return method is not Declarations.postproc_decode
