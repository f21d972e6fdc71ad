"""SIMD intrinsics for the innermost loops.

numba does not vectorise a comparison into a bit mask, so these operations are written with LLVM's
portable vector types. LLVM lowers them to AVX-512, AVX2, NEON or scalar code, depending on the CPU.
They honour ``NUMBA_BOUNDSCHECK``.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, Sequence, Tuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

if TYPE_CHECKING:
    from numba.core.base import BaseContext
    from numba.core.typing import Context, Signature

#: What numba expects from an intrinsic: its signature, and the function that emits its code.
_Definition = Tuple['Signature', Callable[..., ir.Value]]

FLOAT32, FLOAT16, BFLOAT16 = range(3)
LANES = 64  # values compared by one `at_least_mask`
FANOUT = 16  # boxes tested by one `overlap_mask`
_PREFETCH_DISTANCE = 4096  # bytes; the hardware's own prefetching stops at each page's end

_I16, _I32, _I64, _F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


class _Vectors:
    """Emits instructions on vectors of a fixed number of lanes."""

    def __init__(self, context: BaseContext, builder: ir.IRBuilder, lanes: int) -> None:
        self.context, self.builder, self.lanes = context, builder, lanes

    def vector_type(self, element: ir.Type) -> ir.VectorType:
        return ir.VectorType(element, self.lanes)

    def constant(self, element: ir.Type, value: float) -> ir.Value:
        return ir.Constant(self.vector_type(element), [value] * self.lanes)

    def splat(self, scalar: ir.Value) -> ir.Value:
        blank = ir.Constant(self.vector_type(scalar.type), ir.Undefined)
        first = self.builder.insert_element(blank, scalar, _I32(0))
        return self.builder.shuffle_vector(first, blank, self.constant(_I32, 0))

    def load(
        self, array_type: types.Array, array: ir.Value, index: ir.Value, element: ir.Type
    ) -> ir.Value:
        return self.builder.load(self.address(array_type, array, index, element), align=1)

    def address(
        self, array_type: types.Array, array: ir.Value, index: ir.Value, element: ir.Type
    ) -> ir.Value:
        """Point at consecutive values, counting ``index`` in units of ``element``."""
        builder = self.builder
        view = self.context.make_array(array_type)(self.context, builder, array)
        if self.context.enable_boundscheck:
            size = _I64(self.context.get_abi_sizeof(element))
            length = builder.sdiv(builder.mul(view.nitems, view.itemsize), size)
            for end in (index, builder.add(index, _I64(self.lanes - 1))):
                cgutils.do_boundscheck(self.context, builder, end, length)
        address = builder.gep(builder.bitcast(view.data, element.as_pointer()), [index])
        return builder.bitcast(address, self.vector_type(element).as_pointer())

    def load_floats(
        self, array_type: types.Array, raw: ir.Value, index: ir.Value, kind: ir.Value
    ) -> ir.Value:
        """Read values of any of the three float dtypes from raw bytes, as float32."""
        builder = self.builder
        result = cgutils.alloca_once(builder, self.vector_type(_F32))
        with builder.if_else(builder.icmp_signed('==', kind, _I64(FLOAT32))) as (full, half):
            with full:
                builder.store(self.load(array_type, raw, index, _F32), result)
            with half:
                bits = builder.zext(self.load(array_type, raw, index, _I16), self.vector_type(_I32))
                bits = builder.shl(bits, self.constant(_I32, 16))
                is_bfloat16 = builder.icmp_signed('==', kind, _I64(BFLOAT16))
                bits = builder.select(is_bfloat16, bits, self._widen_float16(bits))
                builder.store(builder.bitcast(bits, self.vector_type(_F32)), result)
        return builder.load(result)

    def _widen_float16(self, bits: ir.Value) -> ir.Value:
        # Integer operations, because LLVM's conversion needs a runtime library on some CPUs.
        builder, ints, floats = self.builder, self.vector_type(_I32), self.vector_type(_F32)
        magnitude = builder.and_(bits, self.constant(_I32, 0x7FFF0000))
        sign = builder.xor(bits, magnitude)
        aligned = builder.lshr(magnitude, self.constant(_I32, 3))
        finite = builder.fmul(builder.bitcast(aligned, floats), self.constant(_F32, 2.0**112))
        special = builder.or_(aligned, self.constant(_I32, 0x7F800000))
        is_special = builder.icmp_unsigned('>=', magnitude, self.constant(_I32, 0x7C000000))
        return builder.or_(sign, builder.select(is_special, special, builder.bitcast(finite, ints)))

    def pick(self, comparison: str, left: ir.Value, right: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.fcmp_ordered(comparison, left, right), left, right)

    def mask(self, conditions: ir.Value) -> ir.Value:
        bits = self.builder.bitcast(conditions, ir.IntType(self.lanes))
        return bits if self.lanes == 64 else self.builder.zext(bits, _I64)


def _prefetch(
    context: BaseContext,
    builder: ir.IRBuilder,
    array_type: types.Array,
    raw: ir.Value,
    index: ir.Value,
    kind: ir.Value,
) -> None:
    """Prefetch the cache lines that the scan reads next. Going past the end is harmless."""
    data = context.make_array(array_type)(context, builder, raw).data
    size = builder.select(builder.icmp_signed('==', kind, _I64(FLOAT32)), _I64(4), _I64(2))
    here = builder.gep(data, [builder.mul(index, size)])
    signature = ir.FunctionType(ir.VoidType(), [here.type, _I32, _I32, _I32])
    prefetch = cgutils.get_or_insert_function(builder.module, signature, 'llvm.prefetch.p0i8')
    for line in range(0, 4 * LANES, 64):
        builder.call(
            prefetch,
            [builder.gep(here, [_I64(_PREFETCH_DISTANCE + line)]), _I32(0), _I32(3), _I32(1)],
        )


@intrinsic
def value_at(
    typing_context: Context, raw: types.Array, index: types.Type, kind: types.Type
) -> _Definition:
    """One value from the raw bytes of a float32, float16 or bfloat16 array."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        values = _Vectors(context, builder, 1).load_floats(signature.args[0], *args)
        return builder.extract_element(values, _I32(0))

    return types.float32(raw, types.int64, types.int64), codegen


@intrinsic
def at_least_mask(
    typing_context: Context, raw: types.Array, index: types.Type, kind: types.Type, thr: types.Type
) -> _Definition:
    """A bit for each of ``LANES`` consecutive values, set if it is at least ``thr`` or is NaN."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        vectors = _Vectors(context, builder, LANES)
        values = vectors.load_floats(signature.args[0], *args[:3])
        _prefetch(context, builder, signature.args[0], *args[:3])
        return vectors.mask(builder.fcmp_unordered('>=', values, vectors.splat(args[3])))

    return types.int64(raw, types.int64, types.int64, types.float32), codegen


@intrinsic
def update_max(
    typing_context: Context,
    raw: types.Array,
    index: types.Type,
    kind: types.Type,
    label: types.Type,
    best: types.Array,
    labels: types.Array,
    at: types.Type,
) -> _Definition:
    """Update a running maximum and its argmax with ``LANES`` consecutive values.

    Where a value exceeds ``best[at:]``, or that is NaN, it is stored there and ``label`` is stored
    in ``labels[at:]``. Returns a bit mask of the values that are NaN.
    """

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        vectors = _Vectors(context, builder, LANES)
        values = vectors.load_floats(signature.args[0], *args[:3])
        _prefetch(context, builder, signature.args[0], *args[:3])
        current = vectors.load(signature.args[4], args[4], args[6], _F32)
        wins = builder.or_(
            builder.fcmp_ordered('>', values, current),
            builder.fcmp_unordered('!=', current, current),
        )
        for array, element, new in ((4, _F32, values), (5, _I32, vectors.splat(args[3]))):
            address = vectors.address(signature.args[array], args[array], args[6], element)
            kept = builder.select(wins, new, builder.load(address, align=1))
            builder.store(kept, address, align=1)
        return vectors.mask(builder.fcmp_unordered('!=', values, values))

    int64 = types.int64
    return int64(raw, int64, int64, types.int32, best, labels, int64), codegen


@intrinsic
def overlap_mask(
    typing_context: Context,
    corners: types.Array,
    index: types.Type,
    box: types.Type,
    offset: types.Type,
    area: types.Type,
) -> _Definition:
    """A bit for each of ``FANOUT`` boxes, set if its intersection with ``box`` exceeds ``area``.

    From ``index`` on, ``corners`` holds all their x1, then all their y1, x2 and y2.
    """

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        vectors = _Vectors(context, builder, FANOUT)
        array, start, query, side_offset, min_area = args

        def edge(column: int, comparison: str) -> ir.Value:
            at = builder.add(start, _I64(column * FANOUT))
            edges = vectors.load(signature.args[0], array, at, _F32)
            return vectors.pick(
                comparison, edges, vectors.splat(builder.extract_value(query, column))
            )

        def side(axis: int) -> ir.Value:
            length = builder.fsub(edge(axis + 2, '<'), edge(axis, '>'))
            length = builder.fadd(length, vectors.splat(side_offset))
            return vectors.pick('>', length, vectors.constant(_F32, 0.0))

        intersection = builder.fmul(side(0), side(1))
        return vectors.mask(builder.fcmp_unordered('>', intersection, vectors.splat(min_area)))

    corner_tuple = types.UniTuple(types.float32, 4)
    return types.int64(corners, types.int64, corner_tuple, types.float32, types.float32), codegen


@intrinsic
def block_max(typing_context: Context, keys: types.Array, index: types.Type) -> _Definition:
    """The largest of ``FANOUT`` consecutive int64 values."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        values = _Vectors(context, builder, FANOUT).load(signature.args[0], args[0], args[1], _I64)
        reduce = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(_I64, [values.type]),
            f'llvm.vector.reduce.smax.v{FANOUT}i64',
        )
        return builder.call(reduce, [values])

    return types.int64(keys, types.int64), codegen


@intrinsic
def bytes_at(typing_context: Context, address: types.Type) -> _Definition:
    """An address as a pointer, for ``numba.carray``."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.uint8)(types.int64), codegen


@intrinsic
def lowest_bit(typing_context: Context, mask: types.Type) -> _Definition:
    """The position of the lowest set bit."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.int64(types.int64), codegen


@intrinsic
def float_bits(typing_context: Context, value: types.Type) -> _Definition:
    """The bits of a float32, as a signed integer."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.sext(builder.bitcast(args[0], _I32), _I64)

    return types.int64(types.float32), codegen


@intrinsic
def power_of_two(typing_context: Context, exponent: types.Type) -> _Definition:
    """``2 ** exponent`` as a float32, for an exponent from -126 to 127."""

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.bitcast(builder.shl(builder.add(args[0], _I32(127)), _I32(23)), _F32)

    return types.float32(types.int32), codegen
