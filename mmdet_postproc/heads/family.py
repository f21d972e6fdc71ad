"""What a family of heads declares, and which of mmdet's classes we know."""

from __future__ import annotations

from typing import Any, Callable, ClassVar, Iterable, Mapping, NamedTuple, Protocol, Sequence

import numpy as np
import torch
from torch import Tensor

from ..core.instances import Instances
from ..core.select import Outputs, Rows, Selected
from .calls import Call, Parameters
from .hooks import IMAGE
from .tensors import each_tensor


class Picks(NamedTuple):
    """The selected candidates of one image, for ``postproc_decode``. Tensors are on the CPU."""

    priors: Any  # (n, 2) points, (n, 4) anchors or RoIs, or (n,) numbers of queries
    preds: Tensor  # (n, k) float32: each prior's channels of the box prediction maps
    levels: Tensor  # (n,) int64
    level_strides: Tensor  # (levels, 2) float32: x and y
    img_shape: Sequence[int]

    @property
    def strides(self) -> Tensor:
        """(n, 2): the x and y stride of each candidate's level."""
        return self.level_strides.index_select(0, self.levels)


class Priors(Protocol):
    """The priors of one image."""

    @property
    def strides(self) -> np.ndarray:
        """(levels, 2) float32: x and y."""

    def at(self, selected: Selected) -> Tensor:
        """Those of the selected candidates, as ``Picks.priors``."""


#: Each stock class that we know, by its full name, with its family.
FAMILIES: dict[str, type[Family]] = {}


class Family:
    """Stock heads that score and decode alike. Defining a subclass declares one.

    Names of stock classes are relative to ``package``. Not every stack has every name.
    """

    package: ClassVar[str]
    #: The mixin that a user's head of this kind takes.
    mixin: ClassVar[str]
    #: The heads that get a twin, abstract bases that get none, and the heads that cannot be served
    #: with the reason. These and ``replaces`` are not inherited.
    heads: ClassVar[list[str]]
    bases: ClassVar[list[str]]
    refused: ClassVar[dict[str, str]]
    #: The hooks that the first of the classes defines, and that this family stands in for.
    replaces: ClassVar[list[str]]
    #: Of a head with several stock bases, a family that replaces a hook or says this comes first.
    decides: ClassVar[bool] = False
    #: Stock methods whose work the plugin does by other means, so an override would never run.
    bypasses: ClassVar[list[str]] = []
    #: The signature of each hook.
    parameters: ClassVar[Mapping[str, Parameters]] = {}
    image_hook: ClassVar[str] = IMAGE
    #: Values of ``HeadTraits``: what the stock heads do when the config is silent.
    traits: ClassVar[Mapping[str, Any]] = {}
    #: Keys of ``test_cfg`` that the plugin applies and the stock heads never read.
    unread_keys: ClassVar[list[str]] = []
    #: Whether ``decode`` gives the score factors, and whether ``carried`` gives any field.
    decodes_factor: ClassVar[bool] = False
    carries_fields: ClassVar[bool] = False
    #: The head goes on to move each of the plugin's detections, or to multiply its score.
    refines_detections: ClassVar[bool] = False
    #: The head's ``num_classes`` then says nothing.
    takes_classes_from_prompt: ClassVar[bool] = False
    #: The hooks that get the decoded candidates, if a user overrides one.
    finishers: ClassVar[list[str]] = []

    def __init_subclass__(cls) -> None:
        for name in ('heads', 'bases', 'refused', 'replaces'):
            setattr(cls, name, vars(cls).get(name, []))
        for name in (*cls.heads, *cls.bases, *cls.refused):
            FAMILIES[f'{cls.package}.{name}'] = cls

    @classmethod
    def stands_in_for(cls, stock: type, hook: str) -> bool:
        return hook in cls.replaces and (*cls.heads, *cls.bases)[0].endswith(f'.{stock.__name__}')

    def __init__(self, head: Any) -> None:
        self.head = head

    def worker(self) -> Any:
        """The module whose hooks reach the plugin."""
        return self.head

    def live_traits(self) -> dict[str, Any]:
        """The traits that depend on how the head was built."""
        return dict(num_classes=getattr(self.head, 'num_classes', None))

    def seen_traits(self, outputs: Outputs) -> dict[str, Any]:
        """Those that only its outputs tell."""
        return {}

    def leaves_to_stock(self, call: Call) -> bool:
        return False

    def as_batch(self, outputs: list[Any]) -> list[Any]:
        """The outputs that the hook for one image gets, as a batch of one."""
        return each_tensor(lambda tensor: tensor[None], outputs)

    def batches(self, call: Call) -> Sequence[Call]:
        """The parts of a batch to work on together."""
        return (call,)

    def stock_activation(self) -> Any:
        """A value of ``Outputs.activation``."""
        raise NotImplementedError

    def activation(self) -> Any:
        return self.head.postproc_activation or self.stock_activation()

    def outputs(self, *outputs: Any) -> Outputs:
        """Say which of ``forward``'s outputs hold the classes, the boxes and the factors."""
        raise NotImplementedError

    def priors(self, call: Call, outputs: Outputs) -> Sequence[Any]:
        """For each image, an object with ``strides`` that gives the priors ``at`` a selection."""
        raise NotImplementedError

    def picks(self, selected: Selected, priors: Any, img_shape: Any) -> Picks:
        tensors = map(torch.from_numpy, (selected.preds, selected.levels, priors.strides))
        return Picks._make((priors.at(selected), *tensors, img_shape))

    def labels(self, selected: Selected) -> np.ndarray:
        """Boxes of different labels do not suppress each other."""
        return selected.labels

    def decode(self, picks: Picks) -> Any:
        """What ``postproc_decode`` does unless a user overrides it."""
        raise NotImplementedError

    def decode_arrays(self, selected: Selected, priors: Any, img_shape: Any) -> np.ndarray | None:
        """The boxes of ``decode`` without the way through tensors, or None to take that way."""
        return None

    def carried(
        self, call: Call, outputs: Outputs, image: int, selected: Selected
    ) -> Mapping[str, np.ndarray | Rows]:
        """More fields that stay with each box."""
        return {}

    def reported(self, kept: Instances) -> Instances:
        """The detections as mmdet wants them, while they are still on the host."""
        return kept

    def completed(self, results: Any, call: Call, image: int) -> Any:
        """The last step, on the detections of an image."""
        return results

    def image_by_image(self, call: Call, stock: Callable[[], list[Any]]) -> list[Any]:
        """Go through a batch in mmdet's loop, which calls a user's hook for each image."""
        return stock()

    def finisher_arguments(self, call: Call, image: int) -> dict[str, Any]:
        """What the first of ``finishers`` takes beyond the usual."""
        return {}


def family_of(cls: type) -> type[Family] | None:
    """The family of exactly this class, if it is one of mmdet's that we know."""
    return FAMILIES.get(f'{cls.__module__}.{cls.__qualname__}')


def stock_bases(classes: Iterable[type]) -> dict[type, type[Family]]:
    """Those of the classes that are mmdet's, in their order, with their families."""
    families = ((cls, family_of(cls)) for cls in classes)
    return {cls: family for cls, family in families if family is not None}


def refusal(classes: Iterable[type]) -> str | None:
    """Why a head with these bases cannot be served, if it cannot."""
    for cls, family in stock_bases(classes).items():
        name = f'{cls.__module__}.{cls.__name__}'[len(family.package) + 1 :]
        if name in family.refused:
            return f'mmdet_postproc does not serve {cls.__name__}: {family.refused[name]}'
    return None
