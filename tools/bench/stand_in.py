"""A device that needs no hardware, and counts what a GPU would pay for.

Its tensors call their device ``meta`` and keep their values in hidden CPU tensors. Every operation
that reaches torch's dispatcher is counted, and one that mixes devices fails as it would on CUDA.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from typing import Any, Callable, Iterator

import torch
from torch import Tensor
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_flatten, tree_map

DEVICE = torch.device('meta')
_ALLOCATIONS = {'empty', 'empty_like', 'empty_strided', 'new_empty', 'new_empty_strided'}
#: Their result's size or value is needed on the host.
_WAITS = {'_local_scalar_dense', 'nonzero', 'masked_select', '_unique2', 'equal', 'bincount'}
#: They read only what they pick from their first argument.
_PICKS = {'index', 'index_select', 'gather', 'take'}
_READS_NO_FIRST = {'copy_', 'fill_', 'zero_', 'new_full', 'new_zeros', 'zeros_like', 'full_like'}
_JOINED_AT_ONCE = 128  # by CUDA's cat, if all are contiguous and of one type

#: Gets an operation's name, its tensors and its results. It may raise, or change the results.
Quirk = Callable[[str, 'list[Tensor]', 'list[Tensor]'], None]


@dataclasses.dataclass
class Counts:
    """Views and allocations are free. A copy is also a launch, and one to the host also a wait."""

    launches: list[str] = dataclasses.field(default_factory=list)
    waits: int = 0
    downloads: list[int] = dataclasses.field(default_factory=list)  # the bytes of each
    uploads: list[int] = dataclasses.field(default_factory=list)
    bytes_read: int = 0
    bytes_made: int = 0  # of all new tensors together, which bounds the peak

    def add(self, name: str, given: list[Tensor], made: list[Tensor]) -> None:
        memory = {_memory(tensor) for tensor in given}
        new = [tensor for tensor in made if _memory(tensor) not in memory]
        self.bytes_made += sum(map(_bytes, new))
        if name in _ALLOCATIONS or (made and not new and not name.endswith('_')):
            return
        launches = 1
        if name in ('cat', '_cat', 'stack'):
            at_once = all(t.is_contiguous() and t.dtype == made[0].dtype for t in given)
            launches = math.ceil(len(given) / _JOINED_AT_ONCE) if at_once else len(given)
        self.launches += [name] * launches
        by_mask = name.startswith('index') and any(t.dtype == torch.bool for t in given[1:])
        self.waits += name in _WAITS or by_mask
        read = given[name in _READS_NO_FIRST :]
        self.bytes_read += sum(map(_bytes, [*made, *given[1:]] if name in _PICKS else read))


class OnDevice(Tensor):
    held: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held: Tensor) -> Any:
        layout = dict(strides=held.stride(), storage_offset=held.storage_offset())
        self = Tensor._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=DEVICE, **layout
        )
        self.held = held
        return self

    def __repr__(self) -> str:
        return f'OnDevice({self.held})'

    # torch does these three past the dispatcher, where a tensor on ``meta`` would lose its values.

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def new_tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=self.dtype).to(DEVICE)

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        sent = (torch.tensor(p).to(DEVICE) if isinstance(p, list) else p for p in parts)
        return super().__getitem__(tuple(sent))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _unobserved():
            return _watches[-1].run(func, args, kwargs or {})


@dataclasses.dataclass
class _Watch:
    counts: Counts
    quirk: Quirk | None = None
    counts_cpu: bool = False

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, tensors = func.__name__.split('.')[0], _tensors((args, kwargs))
        there = [tensor for tensor in tensors if isinstance(tensor, OnDevice)]
        target = kwargs.get('device') or (DEVICE if there else None)
        target = args[0].device if name == 'copy_' else target
        if not there and target != DEVICE and not self.counts_cpu:
            return func(*args, **kwargs)
        if there and name != 'copy_' and any(t.dim() and type(t) is not OnDevice for t in tensors):
            raise AssertionError(f'{name} mixes tensors on the CPU and on the device')
        args, kwargs = tree_map(_on_cpu, (args, kwargs))
        result = func(*args, **kwargs)
        given, made = _tensors((args, kwargs)), _tensors(result)
        if self.quirk is not None:
            self.quirk(name, given, made)
        self.counts.add(name, given, made)
        if self.counts_cpu:
            return result
        if name in ('_to_copy', 'copy_') and tensors[-1].device != target:
            copies = self.counts.uploads if target == DEVICE else self.counts.downloads
            copies.append(_bytes(given[-1]))
            self.counts.waits += target != DEVICE
        if name.endswith('_'):
            return tensors[0]
        return tree_map(_on_device, result) if target == DEVICE else result


_watches = [_Watch(Counts())]


@contextlib.contextmanager
def counting(quirk: Quirk | None = None, counts_cpu: bool = False) -> Iterator[Counts]:
    """Count the work on the stand-in. With ``counts_cpu``, count CPU tensors as if they were on it.

    That is for stock mmdet, whose compiled operators take no other tensors.
    """
    _watches.append(_Watch(Counts(), quirk, counts_cpu))
    try:
        with _mode():
            yield _watches[-1].counts
    finally:
        _watches.pop()


def moved(head: Any) -> Any:
    """Put a head's buffers on the stand-in. Post-processing reads none of its parameters."""
    for module in head.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, OnDevice(_on_cpu(buffer)))
    return head


if hasattr(_python_dispatch, 'TorchDispatchMode'):

    class _mode(_python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return _watches[-1].run(func, args, kwargs or {})

    _unobserved: Any = contextlib.nullcontext
else:  # torch 1.11

    def _mode() -> Any:  # type: ignore[no-redef]
        return _python_dispatch.enable_python_mode(OnDevice)

    @contextlib.contextmanager
    def _unobserved() -> Iterator[None]:
        guard = torch._C._DisableTorchDispatch()
        try:
            yield
        finally:
            del guard


def _on_cpu(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device('cpu')
    return value.held if isinstance(value, OnDevice) else value


def _on_device(value: Any) -> Any:
    return OnDevice(value) if isinstance(value, Tensor) else value


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_flatten(values)[0] if isinstance(value, Tensor)]


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _memory(tensor: Tensor) -> int:
    storage = tensor.untyped_storage() if hasattr(tensor, 'untyped_storage') else tensor.storage()
    return storage.data_ptr()
