"""``Family``, which describes how a group of stock heads scores and decodes."""

from __future__ import annotations

from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    ClassVar,
    Iterable,
    Mapping,
    NamedTuple,
    Protocol,
    Sequence,
    Union,
)

import numpy as np
import torch
from torch import Tensor, nn

from ..core.instances import Instances
from ..core.select import Outputs, Rows, Selected
from .calls import Call, Parameters
from .hooks import IMAGE
from .tensors import map_tensors

if TYPE_CHECKING:
    from mmengine.structures import InstanceData

#: 'sigmoid', 'softmax', 'none', or a function from rows of logits to rows of scores.
Activation = Union[str, Callable[[Tensor], Tensor]]


class Picks(NamedTuple):
    """The n selected candidates of one image, as passed to ``postproc_decode``.

    All tensors are on the CPU.

    Attributes:
        priors: (n, 2) points, (n, 4) anchors or RoIs, or (n,) query indices.
        preds: (n, k) float32, each prior's channels of the box prediction maps.
        levels: (n,) int64 feature level of each candidate.
        level_strides: (levels, 2) float32 x and y stride of each level.
        img_shape: Height and width of the network's input, for clipping.
    """

    priors: Tensor
    preds: Tensor
    levels: Tensor
    level_strides: Tensor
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
        """Return the priors of the selected candidates, as in ``Picks.priors``."""


#: Maps the fully qualified name of each known stock class to its family.
FAMILIES: dict[str, type[Family]] = {}


class Family:
    """A group of stock heads that score and decode alike. Subclassing registers the family.

    Names of stock classes are relative to ``package``. Some exist only in one mmdet version.

    Args:
        head: The head instance to work on.
    """

    package: ClassVar[str]
    #: Name of the mixin for custom heads of this kind.
    mixin: ClassVar[str]
    #: Heads that get a twin, abstract bases that get none, and unsupported heads with the reason.
    #: These three and ``replaces`` are not inherited.
    heads: ClassVar[list[str]]
    bases: ClassVar[list[str]]
    refused: ClassVar[dict[str, str]]
    #: Hooks defined by the first listed class that this family reimplements.
    replaces: ClassVar[list[str]]
    #: With several stock bases, a family that sets this or replaces a hook takes precedence.
    takes_precedence: ClassVar[bool] = False
    #: Stock methods that the plugin never calls, so overriding them is an error.
    bypasses: ClassVar[list[str]] = []
    #: The signature of each hook.
    parameters: ClassVar[Mapping[str, Parameters]] = {}
    image_hook: ClassVar[str] = IMAGE
    #: ``HeadTraits`` values: the stock heads' behaviour for keys that the config omits.
    traits: ClassVar[Mapping[str, Any]] = {}
    #: Keys of ``test_cfg`` that the plugin applies and the stock heads never read.
    unread_keys: ClassVar[list[str]] = []
    #: Whether ``decode`` returns score factors, and whether ``carried_fields`` returns any field.
    decodes_factor: ClassVar[bool] = False
    carries_fields: ClassVar[bool] = False
    #: Whether the head moves or rescores the detections after the plugin has produced them.
    refines_detections: ClassVar[bool] = False
    #: Whether a text prompt defines the classes, in which case ``num_classes`` is ignored.
    takes_classes_from_prompt: ClassVar[bool] = False
    #: Hooks that receive the decoded candidates when a user overrides one of them.
    finish_hooks: ClassVar[list[str]] = []

    def __init_subclass__(cls) -> None:
        for name in ('heads', 'bases', 'refused', 'replaces'):
            setattr(cls, name, vars(cls).get(name, []))
        for name in (*cls.heads, *cls.bases, *cls.refused):
            FAMILIES[f'{cls.package}.{name}'] = cls

    @classmethod
    def replaces_hook(cls, stock: type, hook: str) -> bool:
        """Return whether this family reimplements ``hook`` as defined by the class ``stock``."""
        return hook in cls.replaces and (*cls.heads, *cls.bases)[0].endswith(f'.{stock.__name__}')

    def __init__(self, head: nn.Module) -> None:
        self.head = head

    def worker(self) -> nn.Module:
        """Return the module whose hooks call the plugin: the head, or an RoI head's box head."""
        return self.head

    def instance_traits(self) -> dict[str, Any]:
        """Return the traits that depend on the head's constructor arguments."""
        return dict(num_classes=getattr(self.head, 'num_classes', None))

    def output_traits(self, outputs: Outputs) -> dict[str, Any]:
        """Return the traits that depend on the network's outputs."""
        return {}

    def uses_stock_method(self, call: Call) -> bool:
        """Return whether this call must go to the stock method."""
        return False

    def as_batch(self, outputs: list[Any]) -> list[Any]:
        """Wrap the outputs passed to the single-image hook as a batch of one."""
        return map_tensors(lambda tensor: tensor[None], outputs)

    def batches(self, call: Call) -> Sequence[Call]:
        """Split a call into the sub-batches to process together."""
        return (call,)

    def stock_activation(self) -> Activation:
        """Return the activation that the stock head applies to its class maps."""
        raise NotImplementedError

    def activation(self) -> Activation:
        return self.head.postproc_activation or self.stock_activation()

    def outputs(self, *outputs: Any) -> Outputs:
        """Identify the class, box and score factor maps among ``forward``'s outputs."""
        raise NotImplementedError

    def priors(self, call: Call, outputs: Outputs) -> Sequence[Priors]:
        """Return the priors of each image."""
        raise NotImplementedError

    def picks(self, selected: Selected, priors: Priors, img_shape: Sequence[int]) -> Picks:
        tensors = map(torch.from_numpy, (selected.preds, selected.levels, priors.strides))
        return Picks._make((priors.at(selected), *tensors, img_shape))

    def labels(self, selected: Selected) -> np.ndarray:
        """Return the labels for suppression, which compares only boxes with the same label."""
        return selected.labels

    def decode(self, picks: Picks) -> Tensor | tuple[Tensor, Tensor]:
        """Decode (n, 4) boxes, or boxes and score factors. The default ``postproc_decode``."""
        raise NotImplementedError

    def decode_arrays(
        self, selected: Selected, priors: Priors, img_shape: Sequence[int]
    ) -> np.ndarray | None:
        """Fast path of ``decode`` on arrays. Return None to fall back to ``decode``."""
        return None

    def carried_fields(
        self, call: Call, outputs: Outputs, image: int, selected: Selected
    ) -> Mapping[str, np.ndarray | Rows]:
        """Return additional per-candidate fields that the head needs in its results."""
        return {}

    def adjust_kept(self, kept: Instances) -> Instances:
        """Adjust the kept detections before they are copied to the device."""
        return kept

    def finalize(
        self, results: InstanceData | tuple, call: Call, image: int
    ) -> InstanceData | tuple | Tensor:
        """Apply the last head-specific step to one image's results, such as adding masks."""
        return results

    def predict_per_image(
        self, call: Call, stock: Callable[[], list[InstanceData | tuple]]
    ) -> list[InstanceData | tuple]:
        """Run mmdet's loop over the batch, which calls the overridden single-image hook."""
        return stock()

    def finish_hook_kwargs(self, call: Call, image: int) -> dict[str, Tensor]:
        """Return additional keyword arguments for the first of ``finish_hooks``."""
        return {}


def family_of(cls: type) -> type[Family] | None:
    """Return the family of a known stock class, ignoring its bases."""
    return FAMILIES.get(f'{cls.__module__}.{cls.__qualname__}')


def stock_bases(classes: Iterable[type]) -> dict[type, type[Family]]:
    """Map the stock classes among ``classes`` to their families, keeping the order."""
    families = ((cls, family_of(cls)) for cls in classes)
    return {cls: family for cls, family in families if family is not None}


def refusal(classes: Iterable[type]) -> str | None:
    """Return why a head with these bases is unsupported, or None if it is supported."""
    for cls, family in stock_bases(classes).items():
        name = f'{cls.__module__}.{cls.__name__}'[len(family.package) + 1 :]
        if name in family.refused:
            return f'mmdet_postproc does not serve {cls.__name__}: {family.refused[name]}'
    return None
