"""What a user's head class may declare, and what the plugin works out about it."""

from __future__ import annotations

from typing import Any, ClassVar, Mapping, NamedTuple

from .family import Family, Picks


class Profile(NamedTuple):
    """What a class with a mixin is, worked out when it is defined."""

    mixin: type
    family: type[Family]
    #: Values of ``HeadTraits``: the stock head's, and those of ``postproc_defaults``.
    traits: Mapping[str, Any]
    defaults: Mapping[str, Any]
    #: The user's classes that come before the mixin.
    own_classes: tuple[type, ...]


class Declarations:
    """What a user's class may declare. It is last in the MRO, so any other base overrides it."""

    postproc_profile: ClassVar[Profile]
    #: How the class maps become scores: 'sigmoid', 'softmax' (background last) or 'none' (they
    #: are scores already). None follows the stock head.
    postproc_activation: ClassVar[str | None] = None
    #: The head's own values of some keys of ``postproc``, such as ``dict(fusion='sqrt')``.
    postproc_defaults: ClassVar[Mapping[str, Any]] = {}

    def postproc_decode(self, picks: Picks) -> Any:
        """Return the boxes of the selected candidates. Override this for another box coding.

        A head whose score factor comes out of decoding returns ``(boxes, factors)``.
        """
        return self.postproc_profile.family(self).decode(picks)

    def postproc_stock(self) -> Any:
        """The stock head's methods, which stand behind the mixin's."""
        return super(self.postproc_profile.mixin, self)
