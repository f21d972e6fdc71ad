"""A twin against its stock head, from the network's outputs to the detections."""

from __future__ import annotations

import statistics
from typing import Any, Callable, NamedTuple, Sequence

import mmcv.ops
import numpy as np
import torch
from torch import Tensor

from . import zoo
from .scenes import SCENES, Scene, head_outputs
from .timing import Lap, Setup, laps, require_equal, row, table, times

FULL_SIZE = (800, 1216)
HEADLINE = ('FCOSHead', 'ATSSHead', 'RetinaHead', 'GFLHead', 'RTMDetSepBNHead')
SOFT_NMS = dict(type='soft_nms', method='gaussian', sigma=0.5)
COLUMNS = ('Stock, ms', 'Twin, ms', 'Speed-up', 'From cold caches', 'Reading the logits, ms')
_OWN_SIZES = {'SSD': (300, 300), 'YOLOV3': (608, 608), 'YOLOX': (640, 640), 'DetIns': (640, 640)}


class Timing(NamedTuple):
    stock: Lap
    twin: Lap
    read: Lap

    @property
    def ratios(self) -> tuple[float, float]:
        return self.stock.steady / self.twin.steady, self.stock.cold / self.twin.cold

    @property
    def cells(self) -> tuple[Any, ...]:
        return self.stock.steady, self.twin.steady, *map(times, self.ratios), self.read.steady


def mapped(function: Callable[[Tensor], Tensor], outputs: Any) -> Any:
    if isinstance(outputs, Tensor):
        return function(outputs)
    return outputs and type(outputs)(mapped(function, part) for part in outputs)


def compare(
    case: str, stock: Any, twin: Any, outputs: Any, metas: Sequence[Any], setup: Setup
) -> Timing:
    """Check that the two heads agree on these outputs, and time them."""
    outputs = mapped(lambda tensor: tensor.to(setup.device), outputs)
    widened = mapped(Tensor.float, outputs)  # stock mmdet cannot take half precision on the CPU
    stock, twin = stock.to(setup.device), twin.to(setup.device)

    def run_stock(**kwargs: Any) -> Any:
        return zoo.predict(stock, widened, metas, rescale=True, **kwargs)

    def run_twin() -> Any:
        return zoo.predict(twin, outputs, metas, rescale=True)

    for image, (ours, theirs) in enumerate(zip(run_twin(), run_stock())):
        if zoo.mismatch(zoo.unpack(ours), zoo.unpack(theirs)) is not None:
            exact = class_by_class(zoo.unpack(run_stock(with_nms=False)[image]), stock.test_cfg)
            require_equal(
                case, zoo.mismatch(zoo.unpack(ours), exact, stock.test_cfg.get('max_per_img'))
            )
    contenders = {'stock': run_stock, 'twin': run_twin, 'read': lambda: read_once(outputs[0])}
    return Timing(**laps(contenders, setup))


def read_once(maps: Sequence[Tensor]) -> list[Tensor]:
    """The cheapest pass over the class maps that torch offers, in their own memory order."""
    flat = (m if m.is_contiguous() else m.permute(0, 2, 3, 1) for m in maps)
    return [m.reshape(-1)[: m.numel() & -2].view(torch.float32).sum() for m in flat]


def class_by_class(found: zoo.Result, cfg: Any) -> zoo.Result:
    """mmcv's suppression without the shifted coordinates that round its IoUs."""
    keys = dict(cfg.nms)
    suppress, parts = getattr(mmcv.ops, keys.pop('type')), []
    for label in np.unique(found.labels):
        dets, _ = suppress(*(field[found.labels == label] for field in found[:2]), **keys)
        parts.append(np.column_stack((dets, np.full(len(dets), label))))
    rows = np.concatenate(parts)
    rows = rows[np.argsort(-rows[:, 4], kind='stable')[: cfg.get('max_per_img')]]
    return zoo.Result(rows[:, :4], rows[:, 4], rows[:, 5])


def generated(
    name: str,
    scene: str | Scene,
    setup: Setup,
    size: tuple[int, int] = FULL_SIZE,
    batch: int = 1,
    nms: Any = None,
    convert: Callable[[Tensor], Tensor] = Tensor.contiguous,
    **changes: Any,
) -> Timing:
    objects, score_thr = SCENES[scene] if isinstance(scene, str) else scene
    cfg = {key: value for key, value in dict(score_thr=score_thr, nms=nms).items() if value}
    if name == 'RTMDetSepBNHead':  # its own config is a low-threshold scene whatever the objects
        cfg.setdefault('score_thr', 0.05)
    size = (96, 128) if setup.quick else size
    stock, twin = zoo.build(name, None, cfg, **changes), zoo.build_twin(name, cfg, **changes)
    outputs = mapped(convert, head_outputs(stock, size, objects, setup.seed, batch))
    return compare(f'{name}, {scene}', stock, twin, outputs, [zoo.meta(*size)] * batch, setup)


def headline(setup: Setup) -> None:
    """Five heads in three scenes, with hard NMS and Soft-NMS."""
    table('Whole head, 800x1216, 80 classes', 'Head', 'Scene', 'NMS', *COLUMNS)
    ratios = []
    for name in filter(zoo.HEADS.__contains__, HEADLINE):
        for scene in SCENES:
            for method, nms in (('hard', None), ('soft', SOFT_NMS)):
                timing = generated(name, scene, setup, nms=nms)
                ratios.append(timing.ratios)
                row(name, scene, method, *timing.cells)
    _summarise(ratios)


def _summarise(ratios: Sequence[tuple[float, float]]) -> None:
    for label, own in zip(('Steady', 'From cold caches'), zip(*ratios)):
        mean = statistics.geometric_mean(own)
        print(f'\n{label}: geometric mean {times(mean)}, lowest {times(min(own))}.')


def drawn(setup: Setup) -> None:
    """The five heads on scenes, image sizes and class counts that the seed draws."""
    rng, ratios = np.random.default_rng(setup.seed), []

    def spread(low: int, high: int) -> int:
        return round(low * (high / low) ** rng.random())

    columns = ('Head', 'Image', 'Classes', 'Objects', 'score_thr', 'NMS', *COLUMNS)
    table('Whole head, drawn from the seed', *columns)
    for name in filter(zoo.HEADS.__contains__, HEADLINE):
        for method, nms in (('hard', None), ('soft', SOFT_NMS)) * (1 if setup.quick else 2):
            size = 32 * spread(16, 32), 32 * spread(20, 42)
            classes, objects = spread(10, 365), spread(2, 100)
            scene = Scene(objects, float(rng.choice((0.05, 0.05, 0.01, 0.001))))
            timing = generated(name, scene, setup, size, nms=nms, num_classes=classes)
            ratios.append(timing.ratios)
            row(name, '{}x{}'.format(*size), classes, *scene, method, *timing.cells)
    _summarise(ratios)


def every_head(setup: Setup) -> None:
    """Each served head with its packaged config, in the crowded scene."""
    table('Every served head, 60 objects', 'Head', 'Image', *COLUMNS)
    for name in zoo.HEADS:
        size = next((size for part, size in _OWN_SIZES.items() if part in name), FULL_SIZE)
        row(name, '{}x{}'.format(*size), *generated(name, 'crowded', setup, size).cells)


def shapes(setup: Setup) -> None:
    """Batches, class counts, image sizes, half precision and channels-last."""
    cases: dict[str, dict[str, Any]] = {
        'batch 16': dict(batch=16),
        '1 class': dict(num_classes=1),
        '1,203 classes': dict(num_classes=1203),
        '320x320': dict(size=(320, 320)),
        '320x320, 1 class': dict(size=(320, 320), num_classes=1),
        '3000x4000': dict(size=(3000, 4000)),
        'float16': dict(convert=Tensor.half),
        'bfloat16': dict(convert=Tensor.bfloat16),
        'channels-last': dict(convert=lambda t: t.contiguous(memory_format=torch.channels_last)),
    }
    table('Other shapes, 60 objects', 'Head', 'Case', *COLUMNS)
    for name in ('FCOSHead', 'RetinaHead'):
        for case, changes in cases.items():
            row(name, case, *generated(name, 'crowded', setup, **changes).cells)
