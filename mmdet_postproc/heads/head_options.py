"""What a head's class and its ``test_cfg`` ask for."""

from __future__ import annotations

from typing import Any, Callable, Mapping

from torch import nn

from ..core.config.cache import cached
from ..core.config.traits import HeadTraits
from ..core.options import Options, parse
from ..views.plan import ViewPlan, plan_views
from .declarations import Declarations

#: The mixins' own methods. Anything else under one of their names is an override.
PLUGIN_METHODS: set[Callable[..., object]] = set()


class HeadOptions:
    """It holds no state of its own, so make one for a head whenever you need it."""

    def __init__(self, head: nn.Module) -> None:
        self.head, self.profile = head, head.postproc_profile
        self.family = self.profile.family(head)

    def traits(self, stock: bool = False, **seen: Any) -> HeadTraits:
        """What the head does when the config is silent; or what its ``stock`` base does.

        ``seen`` are the fields that a prediction has shown.
        """
        fields = {**self.profile.traits, **self.family.live_traits(), **seen}
        if self.profile.defaults and not stock:
            fields.update(self.profile.defaults, declared=frozenset(self.profile.defaults))
        return HeadTraits(**fields)

    def cfg(self, given: Mapping[str, Any] | None = None) -> Any:
        """The config that a call has ``given``, or else the head's ``test_cfg`` as it is now."""
        return getattr(self.head, 'test_cfg', None) if given is None else given

    def options(self, cfg: Mapping[str, Any] | None = None, **seen: Any) -> Options:
        """The checked options in force. The arguments are those of ``cfg`` and ``traits``."""
        return cached(parse, self.cfg(cfg), self.traits(**seen))

    def view_plan(self, tta_cfg: Mapping[str, Any] | None, key: str) -> ViewPlan:
        """The stages under test-time augmentation. Errors call ``tta_cfg`` by ``key``."""
        return cached(plan_views, (self.cfg(), tta_cfg), self.traits(), key)

    def check(self) -> None:
        """Raise an ``OptionError`` for anything wrong in ``test_cfg``."""
        self.options()
        if 'tta_cfg' in (self.cfg() or {}):
            self.view_plan(self.cfg()['tta_cfg'], 'test_cfg.tta_cfg')

    def is_overridden(self, hook: str) -> bool:
        """Whether anything but the mixin's method would run, be it a subclass's or a patch."""
        return getattr(getattr(self.head, hook), '__func__', None) not in PLUGIN_METHODS

    def has_own_decoding(self) -> bool:
        """Whether the head's class overrides ``postproc_decode``."""
        method = getattr(self.head.postproc_decode, '__func__', None)
        return method is not Declarations.postproc_decode
