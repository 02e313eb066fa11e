"""Products of small matrices inside kernels, in the widest vectors that the processor has.

A BLAS call costs more than the whole product at these sizes, and Numba's own loops leave the sums in
memory. These intrinsics keep a tile of sums in registers. Matrices are flat, row-major arrays.

Numba's internals are looked up while compiling, never on import, so that a change in them fails only these kernels.
"""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

# (rows, vectors, ragged): tiles that fit the registers, widest first. A ragged tile masks its last vector.
_AVX512_TILES = [(4, 4, False), (8, 2, True), (8, 1, True)]
_TILES = [(4, 2, False), (8, 1, False), (8, 1, True)]
_I32, _I64 = ir.IntType(32), ir.IntType(64)


def vector_bytes() -> int:
    named = numba.config.CPU_FEATURES
    features = (numba.core.codegen.get_host_cpu_features() if named is None else named).split(",")
    return 64 if "+avx512f" in features else 32 if "+avx" in features else 16


class _Vectors:
    """Writes vector instructions for one floating-point type."""

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any) -> None:
        self.b = builder
        bits = signature.args[0].dtype.bitwidth
        self.lanes = vector_bytes() * 8 // bits
        self.type = ir.VectorType(context.get_value_type(signature.args[0].dtype), self.lanes)
        self.name = f"v{self.lanes}f{bits}"
        self.zero = ir.Constant(self.type, None)
        self.args = [
            context.make_array(kind)(context, builder, arg).data
            if isinstance(kind, types.Array)
            else context.cast(builder, arg, kind, types.int64)
            for kind, arg in zip(signature.args, args, strict=True)
        ]

    def call(self, name: str, result: Any, *args: Any) -> Any:
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return self.b.call(numba.core.cgutils.get_or_insert_function(self.b.module, kind, name), args)

    def at(self, pointer: Any, *steps: tuple[Any, Any]) -> Any:
        """The pointer, moved on by each count times its stride."""
        for step in steps:
            pointer = self.b.gep(pointer, [self.b.mul(*(_I64(n) if isinstance(n, int) else n for n in step))])
        return pointer

    def pick(self, first: Any, second: Any, places: list[int]) -> Any:
        return self.b.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(places)), places))

    def splat(self, value: Any) -> Any:
        empty = ir.Constant(ir.VectorType(value.type, self.lanes), None)
        return self.pick(self.b.insert_element(empty, value, _I32(0)), empty, [0] * self.lanes)

    def first(self, count: Any) -> Any:
        """A mask of the first `count` lanes."""
        places = ir.Constant(ir.VectorType(_I32, self.lanes), list(range(self.lanes)))
        return self.b.icmp_signed("<", places, self.splat(self.b.trunc(count, _I32)))

    def load(self, pointer: Any, mask: Any = None) -> Any:
        pointer = self.b.bitcast(pointer, self.type.as_pointer())
        if mask is None:
            return self.b.load(pointer, align=1)
        return self.call(f"llvm.masked.load.{self.name}.p0", self.type, pointer, _I32(1), mask, self.zero)

    def store(self, value: Any, pointer: Any, mask: Any = None) -> None:
        pointer = self.b.bitcast(pointer, self.type.as_pointer())
        if mask is None:
            self.b.store(value, pointer, align=1)
        else:
            self.call(f"llvm.masked.store.{self.name}.p0", ir.VoidType(), value, pointer, _I32(1), mask)

    def add_product(self, total: Any, first: Any, second: Any) -> None:
        self.b.store(self.call(f"llvm.fmuladd.{self.name}", self.type, first, second, self.b.load(total)), total)

    def loop(self, start: Any, stop: Any, step: int = 1) -> Any:
        return numba.core.cgutils.for_range_slice(
            self.b, _I64(start) if isinstance(start, int) else start, stop, _I64(step)
        )

    def whole(self, count: Any, step: int) -> Any:
        """count, rounded down to a multiple of step."""
        return self.b.sub(count, self.b.srem(count, _I64(step)))


def _tile(v: _Vectors, row: Any, column: Any, n_rows: int, masks: list[Any]) -> None:
    a, a_row, a_depth, b, c, _, depth, width, add = v.args
    a, b, c = v.at(a, (row, a_row)), v.at(b, (column, 1)), v.at(c, (row, width), (column, 1))
    places = [(i, j) for i in range(n_rows) for j in range(len(masks))]
    sums = {place: numba.core.cgutils.alloca_once_value(v.b, v.zero) for place in places}
    with v.b.if_then(v.b.icmp_signed("!=", add, _I64(0))):
        for i, j in places:
            v.b.store(v.load(v.at(c, (i, width), (j, v.lanes)), masks[j]), sums[i, j])
    with v.loop(0, depth) as (k, _):
        right = [v.load(v.at(b, (k, width), (j, v.lanes)), mask) for j, mask in enumerate(masks)]
        for i in range(n_rows):
            left = v.splat(v.b.load(v.at(a, (k, a_depth), (i, a_row))))
            for j, vector in enumerate(right):
                v.add_product(sums[i, j], left, vector)
    for i, j in places:
        v.store(v.b.load(sums[i, j]), v.at(c, (i, width), (j, v.lanes)), masks[j])


@intrinsic  # type: ignore[untyped-decorator]
def multiply(
    _: Any, a: Any, a_row: Any, a_depth: Any, b: Any, c: Any, rows: Any, depth: Any, width: Any, add: Any
) -> Any:
    """c = A b, or with `add`, c += A b. A[i, k] is a[i a_row + k a_depth]; b is (depth, width)."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> None:
        v = _Vectors(context, builder, signature, args)
        n_rows, n_columns, start = v.args[5], v.args[7], _I64(0)
        for tall, vectors, ragged in _AVX512_TILES if vector_bytes() == 64 else _TILES:
            span = vectors * v.lanes
            stop = builder.add(n_columns, _I64(v.lanes - 1 if ragged else 0))
            stop = builder.add(start, v.whole(builder.sub(stop, start), span))
            with v.loop(start, stop, span) as (column, _):
                last = builder.sub(builder.sub(n_columns, column), _I64(span - v.lanes))
                masks = [None] * (vectors - 1) + [v.first(last) if ragged else None]
                with v.loop(0, v.whole(n_rows, tall), tall) as (row, _):
                    _tile(v, row, column, tall, masks)
                with v.loop(v.whole(n_rows, tall), n_rows) as (row, _):
                    _tile(v, row, column, 1, masks)
            start = stop

    return types.void(a, a_row, a_depth, b, c, rows, depth, width, add), write


@intrinsic  # type: ignore[untyped-decorator]
def dot(_: Any, a: Any, b: Any, count: Any) -> Any:
    """The inner product of the first `count` entries of a and b."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        v = _Vectors(context, builder, signature, args)
        left, right, length = v.args
        total = numba.core.cgutils.alloca_once_value(builder, v.zero)
        with v.loop(0, length, v.lanes) as (k, _):
            mask = v.first(builder.sub(length, k))
            v.add_product(total, v.load(v.at(left, (k, 1)), mask), v.load(v.at(right, (k, 1)), mask))
        sums, half = builder.load(total), v.lanes // 2
        while half:
            low, high = (v.pick(sums, sums, list(range(i, i + half))) for i in (0, half))
            sums, half = builder.fadd(low, high), half // 2
        return builder.extract_element(sums, _I32(0))

    return a.dtype(a, b, count), write


@intrinsic  # type: ignore[untyped-decorator]
def transpose(_: Any, a: Any, out: Any, rows: Any, width: Any) -> Any:
    """Write the transpose of a, which is (rows, width), to out."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> None:
        v = _Vectors(context, builder, signature, args)
        source, target, n_rows, n_columns = v.args
        half, nothing = v.lanes // 2, v.first(_I64(0))
        with v.loop(0, n_rows, v.lanes) as (row, _), v.loop(0, n_columns, v.lanes) as (column, _):
            tall, wide = builder.sub(n_rows, row), builder.sub(n_columns, column)

            def inside(line: int, lines: Any, length: Any) -> Any:
                return builder.select(builder.icmp_signed("<", _I64(line), lines), v.first(length), nothing)

            block = [
                v.load(v.at(source, (row, n_columns), (i, n_columns), (column, 1)), inside(i, tall, wide))
                for i in range(v.lanes)
            ]
            for _ in range(half.bit_length()):  # Interleaving the halves log2(lanes) times transposes.
                block = [
                    v.pick(block[i], block[i + half], [at + k // 2 + k % 2 * v.lanes for k in range(v.lanes)])
                    for i in range(half)
                    for at in (0, half)
                ]
            for i, line in enumerate(block):
                v.store(line, v.at(target, (column, n_rows), (i, n_rows), (row, 1)), inside(i, wide, tall))

    return types.void(a, out, rows, width), write


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_: Any, row: Any) -> Any:
    """Start loading a row into the cache."""

    def write(context: Any, builder: Any, signature: Any, args: Any) -> None:
        v = _Vectors(context, builder, signature, args)
        last = builder.sub(context.make_array(row)(context, builder, args[0]).nitems, _I64(1))
        with v.loop(0, builder.add(last, _I64(v.lanes)), v.lanes) as (k, _):
            place = v.at(v.args[0], (builder.select(builder.icmp_signed("<", k, last), k, last), 1))
            v.call(
                "llvm.prefetch.p0",
                ir.VoidType(),
                builder.bitcast(place, numba.core.cgutils.voidptr_t),
                _I32(0),
                _I32(3),
                _I32(1),
            )

    return types.void(row), write
