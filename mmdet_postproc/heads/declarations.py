"""The attributes that a custom head class can set, and what the plugin derives from them."""

from __future__ import annotations

from typing import Any, ClassVar, Mapping, NamedTuple

from torch import Tensor

from .family import Family, Picks


class HeadProfile(NamedTuple):
    """Properties of a head class with a mixin, computed when the class is defined."""

    mixin: type
    family: type[Family]
    #: ``HeadTraits`` values of the stock head, and the merged ``postproc_defaults``.
    traits: Mapping[str, Any]
    defaults: Mapping[str, Any]
    #: The user's classes that precede the mixin in the MRO.
    user_classes: tuple[type, ...]


class Declarations:
    """Attributes and methods that a custom head can override. Last in the MRO."""

    postproc_profile: ClassVar[HeadProfile]
    #: How the class maps become scores: 'sigmoid', 'softmax' (background last) or 'none' (they
    #: are scores already). None follows the stock head.
    postproc_activation: ClassVar[str | None] = None
    #: The head's defaults for some keys of ``postproc``, such as ``dict(fusion='sqrt')``.
    postproc_defaults: ClassVar[Mapping[str, Any]] = {}

    def postproc_decode(self, picks: Picks) -> Tensor | tuple[Tensor, Tensor]:
        """Decode the selected candidates. Override this for a custom box coding.

        Args:
            picks: Priors and box predictions of one image's n candidates, on the CPU.

        Returns:
            (n, 4) boxes as x1, y1, x2, y2 in input pixels, as a tensor or ``BaseBoxes``. If
            decoding also yields (n,) score factors, return ``(boxes, factors)``.
        """
        return self.postproc_profile.family(self).decode(picks)

    def postproc_stock(self) -> Any:
        """Return a ``super()`` proxy for the stock methods that the mixin overrides."""
        return super(self.postproc_profile.mixin, self)
