"""Vector instructions for the innermost loops.

numba does not vectorise a comparison into a bit mask, so these few steps are spelled in LLVM's
portable vector types. LLVM lowers them to AVX-512, AVX2, NEON or scalar code, whichever the CPU
has. They honour ``NUMBA_BOUNDSCHECK``.
"""

from __future__ import annotations

from typing import Any, Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

FLOAT32, FLOAT16, BFLOAT16 = range(3)
WORD = 64  # values compared by one `reaching`
FAN = 16  # boxes tested by one `overlapping`
_AHEAD = 4096  # bytes; the hardware's own prefetching stops at each page's end

_I16, _I32, _I64, _F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


class _Vectors:
    """Emits instructions on vectors of a fixed number of lanes."""

    def __init__(self, context: Any, builder: Any, lanes: int) -> None:
        self.context, self.builder, self.lanes = context, builder, lanes

    def of(self, element: Any) -> Any:
        return ir.VectorType(element, self.lanes)

    def constant(self, element: Any, value: float) -> Any:
        return ir.Constant(self.of(element), [value] * self.lanes)

    def splat(self, scalar: Any) -> Any:
        blank = ir.Constant(self.of(scalar.type), ir.Undefined)
        first = self.builder.insert_element(blank, scalar, _I32(0))
        return self.builder.shuffle_vector(first, blank, self.constant(_I32, 0))

    def load(self, array_type: Any, array: Any, index: Any, element: Any) -> Any:
        return self.builder.load(self.address(array_type, array, index, element), align=1)

    def address(self, array_type: Any, array: Any, index: Any, element: Any) -> Any:
        """Point at consecutive values, counting ``index`` in units of ``element``."""
        builder = self.builder
        view = self.context.make_array(array_type)(self.context, builder, array)
        if self.context.enable_boundscheck:
            size = _I64(self.context.get_abi_sizeof(element))
            length = builder.sdiv(builder.mul(view.nitems, view.itemsize), size)
            for end in (index, builder.add(index, _I64(self.lanes - 1))):
                cgutils.do_boundscheck(self.context, builder, end, length)
        address = builder.gep(builder.bitcast(view.data, element.as_pointer()), [index])
        return builder.bitcast(address, self.of(element).as_pointer())

    def load_floats(self, array_type: Any, raw: Any, index: Any, kind: Any) -> Any:
        """Read values of any of the three float kinds from raw bytes, as float32."""
        builder = self.builder
        result = cgutils.alloca_once(builder, self.of(_F32))
        with builder.if_else(builder.icmp_signed('==', kind, _I64(FLOAT32))) as (full, half):
            with full:
                builder.store(self.load(array_type, raw, index, _F32), result)
            with half:
                bits = builder.zext(self.load(array_type, raw, index, _I16), self.of(_I32))
                bits = builder.shl(bits, self.constant(_I32, 16))
                is_brain = builder.icmp_signed('==', kind, _I64(BFLOAT16))
                bits = builder.select(is_brain, bits, self._widen_float16(bits))
                builder.store(builder.bitcast(bits, self.of(_F32)), result)
        return builder.load(result)

    def _widen_float16(self, bits: Any) -> Any:
        # Integer steps, because LLVM's own conversion needs a helper library on some CPUs.
        builder, ints, floats = self.builder, self.of(_I32), self.of(_F32)
        magnitude = builder.and_(bits, self.constant(_I32, 0x7FFF0000))
        sign = builder.xor(bits, magnitude)
        aligned = builder.lshr(magnitude, self.constant(_I32, 3))
        finite = builder.fmul(builder.bitcast(aligned, floats), self.constant(_F32, 2.0**112))
        special = builder.or_(aligned, self.constant(_I32, 0x7F800000))
        is_special = builder.icmp_unsigned('>=', magnitude, self.constant(_I32, 0x7C000000))
        return builder.or_(sign, builder.select(is_special, special, builder.bitcast(finite, ints)))

    def pick(self, comparison: str, left: Any, right: Any) -> Any:
        return self.builder.select(self.builder.fcmp_ordered(comparison, left, right), left, right)

    def mask(self, truths: Any) -> Any:
        bits = self.builder.bitcast(truths, ir.IntType(self.lanes))
        return bits if self.lanes == 64 else self.builder.zext(bits, _I64)


def _prefetch(context: Any, builder: Any, array_type: Any, raw: Any, index: Any, kind: Any) -> None:
    """Ask for the cache lines that the scan reaches soon. A prefetch past the end is harmless."""
    data = context.make_array(array_type)(context, builder, raw).data
    size = builder.select(builder.icmp_signed('==', kind, _I64(FLOAT32)), _I64(4), _I64(2))
    here = builder.gep(data, [builder.mul(index, size)])
    signature = ir.FunctionType(ir.VoidType(), [here.type, _I32, _I32, _I32])
    prefetch = cgutils.get_or_insert_function(builder.module, signature, 'llvm.prefetch.p0i8')
    for line in range(0, 4 * WORD, 64):
        builder.call(
            prefetch, [builder.gep(here, [_I64(_AHEAD + line)]), _I32(0), _I32(3), _I32(1)]
        )


@intrinsic
def value_at(typing: Any, raw: Any, index: Any, kind: Any) -> tuple[Any, Callable[..., Any]]:
    """One value from the raw bytes of a float32, float16 or bfloat16 array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = _Vectors(context, builder, 1).load_floats(signature.args[0], *args)
        return builder.extract_element(values, _I32(0))

    return types.float32(raw, types.int64, types.int64), emit


@intrinsic
def reaching(
    typing: Any, raw: Any, index: Any, kind: Any, thr: Any
) -> tuple[Any, Callable[..., Any]]:
    """A bit for each of ``WORD`` consecutive values, set if it is at least ``thr`` or is NaN."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = _Vectors(context, builder, WORD)
        values = vectors.load_floats(signature.args[0], *args[:3])
        _prefetch(context, builder, signature.args[0], *args[:3])
        return vectors.mask(builder.fcmp_unordered('>=', values, vectors.splat(args[3])))

    return types.int64(raw, types.int64, types.int64, types.float32), emit


@intrinsic
def keep_larger(
    typing: Any, raw: Any, index: Any, kind: Any, label: Any, best: Any, labels: Any, at: Any
) -> tuple[Any, Callable[..., Any]]:
    """Where one of ``WORD`` values exceeds ``best[at:]``, or that is NaN, put it there and
    ``label`` in ``labels[at:]``. Returns a bit for each value that is NaN."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = _Vectors(context, builder, WORD)
        values = vectors.load_floats(signature.args[0], *args[:3])
        _prefetch(context, builder, signature.args[0], *args[:3])
        held = vectors.load(signature.args[4], args[4], args[6], _F32)
        wins = builder.or_(
            builder.fcmp_ordered('>', values, held), builder.fcmp_unordered('!=', held, held)
        )
        for array, element, new in ((4, _F32, values), (5, _I32, vectors.splat(args[3]))):
            address = vectors.address(signature.args[array], args[array], args[6], element)
            kept = builder.select(wins, new, builder.load(address, align=1))
            builder.store(kept, address, align=1)
        return vectors.mask(builder.fcmp_unordered('!=', values, values))

    whole = types.int64
    return whole(raw, whole, whole, types.int32, best, labels, whole), emit


@intrinsic
def overlapping(
    typing: Any, corners: Any, index: Any, box: Any, offset: Any, area: Any
) -> tuple[Any, Callable[..., Any]]:
    """A bit for each of ``FAN`` boxes, set if it shares more than ``area`` with ``box``.

    From ``index`` on, ``corners`` holds all their x1, then all their y1, x2 and y2.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = _Vectors(context, builder, FAN)
        array, start, query, extra, needed = args

        def edge(column: int, comparison: str) -> Any:
            at = builder.add(start, _I64(column * FAN))
            theirs = vectors.load(signature.args[0], array, at, _F32)
            return vectors.pick(
                comparison, theirs, vectors.splat(builder.extract_value(query, column))
            )

        def side(axis: int) -> Any:
            length = builder.fsub(edge(axis + 2, '<'), edge(axis, '>'))
            length = builder.fadd(length, vectors.splat(extra))
            return vectors.pick('>', length, vectors.constant(_F32, 0.0))

        shared = builder.fmul(side(0), side(1))
        return vectors.mask(builder.fcmp_unordered('>', shared, vectors.splat(needed)))

    corner_tuple = types.UniTuple(types.float32, 4)
    return types.int64(corners, types.int64, corner_tuple, types.float32, types.float32), emit


@intrinsic
def largest(typing: Any, keys: Any, index: Any) -> tuple[Any, Callable[..., Any]]:
    """The largest of ``FAN`` consecutive int64 values."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = _Vectors(context, builder, FAN).load(signature.args[0], args[0], args[1], _I64)
        reduce = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(_I64, [values.type]),
            f'llvm.vector.reduce.smax.v{FAN}i64',
        )
        return builder.call(reduce, [values])

    return types.int64(keys, types.int64), emit


@intrinsic
def bytes_at(typing: Any, address: Any) -> tuple[Any, Callable[..., Any]]:
    """An address as a pointer, for ``numba.carray``."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.uint8)(types.int64), emit


@intrinsic
def lowest_bit(typing: Any, mask: Any) -> tuple[Any, Callable[..., Any]]:
    """The position of the lowest set bit."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.int64(types.int64), emit


@intrinsic
def float_bits(typing: Any, value: Any) -> tuple[Any, Callable[..., Any]]:
    """The bits of a float32, as a signed integer."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sext(builder.bitcast(args[0], _I32), _I64)

    return types.int64(types.float32), emit


@intrinsic
def power_of_two(typing: Any, exponent: Any) -> tuple[Any, Callable[..., Any]]:
    """As a float32, for an exponent from -126 to 127."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.shl(builder.add(args[0], _I32(127)), _I32(23)), _F32)

    return types.float32(types.int32), emit
