"""The forward and backward pass of negative sampling, as vector code that keeps a group of targets in registers.

Matrices are flat float32 arrays. A row is named by its offset, and its length, `stride`, is a multiple of LANES.
The order of every sum is fixed, so a run repeats bit for bit. Nothing checks bounds.
"""

from typing import Any

from llvmlite import ir

from streamidx.kernels.intrinsics import emit_pointer
from streamidx.kernels.jit import cgutils, intrinsic, types

# float32 values in an AVX2 register.
LANES = 8
# Targets in one pass: a word and the default 5 negatives. With their updates, they fill 12 of AVX2's 16 registers.
GROUP_SIZE = 6
# Scores are clamped to this magnitude, where the sigmoid is within 0.0004 of 0 or 1.
_MAX_SCORE = 8.0

_INDEX, _FLOAT = ir.IntType(64), ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, LANES)


class _VectorBuilder:
    """Emits operations on the array arguments of one intrinsic call."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    def load(self, array: Any, offset: Any, element_type: Any = _VECTOR) -> Any:
        return self._builder.load(emit_pointer(self._builder, array, offset, to=element_type), align=4)

    def store(self, array: Any, offset: Any, value: Any) -> None:
        self._builder.store(value, emit_pointer(self._builder, array, offset, to=_VECTOR), align=4)

    def load_group(self, offsets: Any) -> list[Any]:
        return [self.load(offsets, _INDEX(i), _INDEX) for i in range(GROUP_SIZE)]

    def load_broadcast(self, array: Any, offset: Any) -> Any:
        first = self._builder.insert_element(_VECTOR(ir.Undefined), self.load(array, offset, _FLOAT), _INDEX(0))
        return self._shuffle(first, first, [0] * LANES)

    def allocate_sums(self) -> list[Any]:
        return [cgutils.alloca_once_value(self._builder, _VECTOR(None)) for _ in range(GROUP_SIZE)]

    def loop_over_columns(self, stride: Any) -> Any:
        return cgutils.for_range_slice(self._builder, _INDEX(0), stride, _INDEX(LANES))

    def multiply_add(self, a: Any, b: Any, addend: Any) -> Any:
        signature = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        function = cgutils.get_or_insert_function(self._builder.module, signature, f"llvm.fmuladd.v{LANES}f32")
        return self._builder.call(function, [a, b, addend])

    def accumulate(self, pointer: Any, a: Any, b: Any) -> None:
        self._builder.store(self.multiply_add(a, b, self._builder.load(pointer)), pointer)

    def sum_lanes(self, vectors: list[Any]) -> Any:
        """Return a vector whose lane i is the sum of `vectors[i]`, by three rounds of pairwise additions."""
        vectors = vectors + [_VECTOR(None)] * (LANES - len(vectors))
        adjacent = [0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15]
        halves = [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]
        for left, right in adjacent, adjacent, halves:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [self._builder.fadd(self._shuffle(a, b, left), self._shuffle(a, b, right)) for a, b in pairs]
        return vectors[0]

    def compute_sigmoid(self, scores: Any) -> Any:
        """exp(-x) is a cubic Taylor polynomial of exp(-x / 16), squared four times. The error is below 0.0001."""
        builder, one = self._builder, _make_constant(1)
        for comparison, limit in ("<", _make_constant(_MAX_SCORE)), (">", _make_constant(-_MAX_SCORE)):
            scores = builder.select(builder.fcmp_ordered(comparison, scores, limit), scores, limit)
        exponent, power = builder.fmul(scores, _make_constant(-1 / 16)), _make_constant(1 / 6)
        for coefficient in 1 / 2, 1, 1:
            power = self.multiply_add(power, exponent, _make_constant(coefficient))
        for _ in range(4):
            power = builder.fmul(power, power)
        return builder.fdiv(one, builder.fadd(one, power))

    def _shuffle(self, a: Any, b: Any, lanes: list[int]) -> Any:
        return self._builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), LANES)(lanes))


def _make_constant(value: float) -> Any:
    return _VECTOR([float(value)] * LANES)


@intrinsic
def compute_scores(_: Any, inputs: Any, row: Any, outputs: Any, targets: Any, stride: Any, scores: Any) -> Any:
    """Write LANES `scores`: the dot products of an input row with the GROUP_SIZE output rows `targets`, then zeros."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        inputs, row, outputs, targets, stride, scores = arguments
        vectors = _VectorBuilder(builder)
        target_rows, sums = vectors.load_group(targets), vectors.allocate_sums()
        with vectors.loop_over_columns(stride) as (column, _):
            values = vectors.load(inputs, builder.add(row, column))
            for target, total in zip(target_rows, sums, strict=True):
                vectors.accumulate(total, values, vectors.load(outputs, builder.add(target, column)))
        vectors.store(scores, _INDEX(0), vectors.sum_lanes([builder.load(total) for total in sums]))

    return types.void(inputs, types.intp, outputs, targets, types.intp, scores), emit


@intrinsic
def convert_to_errors(_: Any, scores: Any, labels: Any, rates: Any) -> Any:
    """Replace the first LANES `scores` with `rates * (labels - sigmoid(scores))`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = _VectorBuilder(builder)
        scores, labels, rates = (vectors.load(array, _INDEX(0)) for array in arguments)
        vectors.store(
            arguments[0], _INDEX(0), builder.fmul(builder.fsub(labels, vectors.compute_sigmoid(scores)), rates)
        )

    return types.void(scores, labels, rates), emit


@intrinsic
def propagate_errors(
    _: Any, inputs: Any, rows: Any, row_count: Any, outputs: Any, targets: Any, errors: Any, stride: Any, updates: Any
) -> Any:
    """For each input row r and target t, with e = `errors[r * LANES + t]`: add e times the input row to the output row,
    and e times the output row's earlier value to row r of `updates`, which may be `inputs`. Rows may repeat.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        inputs, rows, row_count, outputs, targets, errors, stride, updates = arguments
        vectors = _VectorBuilder(builder)
        target_rows = vectors.load_group(targets)
        with vectors.loop_over_columns(stride) as (column, _):
            offsets, sums = [builder.add(target, column) for target in target_rows], vectors.allocate_sums()
            output_values = [vectors.load(outputs, offset) for offset in offsets]
            with cgutils.for_range(builder, row_count) as loop:
                row = builder.add(vectors.load(rows, loop.index, _INDEX), column)
                # Two partial sums halve the chain of dependent multiply-adds.
                values, partial_sums = vectors.load(inputs, row), [vectors.load(updates, row), _make_constant(-0.0)]
                for lane, (output, total) in enumerate(zip(output_values, sums, strict=True)):
                    error_index = builder.add(builder.mul(loop.index, _INDEX(LANES)), _INDEX(lane))
                    error = vectors.load_broadcast(errors, error_index)
                    partial_sums[lane % 2] = vectors.multiply_add(error, output, partial_sums[lane % 2])
                    vectors.accumulate(total, error, values)
                vectors.store(updates, row, builder.fadd(*partial_sums))
            for offset, total in zip(offsets, sums, strict=True):
                vectors.store(outputs, offset, builder.fadd(vectors.load(outputs, offset), builder.load(total)))

    return types.void(inputs, rows, types.intp, outputs, targets, errors, types.intp, updates), emit


@intrinsic
def add_rows(_: Any, source: Any, source_row: Any, target: Any, target_row: Any, stride: Any) -> Any:
    """Add a row of `source` to a row of `target`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, source_row, target, target_row, stride = arguments
        vectors = _VectorBuilder(builder)
        with vectors.loop_over_columns(stride) as (column, _):
            offset, values = builder.add(target_row, column), vectors.load(source, builder.add(source_row, column))
            vectors.store(target, offset, builder.fadd(vectors.load(target, offset), values))

    return types.void(source, types.intp, target, types.intp, types.intp), emit
