"""Machine operations that kernels need and numba lacks. None checks bounds, and all assume little-endian words."""

from typing import Any

from streamidx.kernels.jit import cgutils, intrinsic, ir, literal_intrinsic, lowering, types


def emit_pointer(builder: Any, array: Any, index: Any, *, to: Any) -> Any:
    """For an intrinsic's code: the address of `array[index]`, as a pointer to another type."""
    data, _ = lowering.emit_fields(builder, array)
    return builder.bitcast(builder.gep(data, [index]), to.as_pointer())


@intrinsic
def load_word(_: Any, array: Any, index: Any) -> Any:
    """The 8 bytes that start at `array[index]`, aligned or not."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(emit_pointer(builder, *arguments, to=cgutils.intp_t), align=1)

    return types.uint64(array, types.intp), emit


@intrinsic
def store_word(_: Any, array: Any, index: Any, word: Any) -> Any:
    """Overwrite the 8 bytes that start at `array[index]`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], emit_pointer(builder, *arguments[:2], to=cgutils.intp_t), align=1)

    return types.void(array, types.intp, types.uint64), emit


@intrinsic
def exchange_atomically(_: Any, array: Any, word: Any) -> Any:
    """Overwrite `array[0]` and return its old value. No other memory access is ordered."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = emit_pointer(builder, arguments[0], cgutils.intp_t(0), to=cgutils.intp_t)
        return builder.atomic_rmw("xchg", pointer, arguments[1], "monotonic")

    return types.int64(array, types.int64), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start loading `array[index]` into the cache."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = emit_pointer(builder, *arguments, to=ir.IntType(8))
        declared = ir.FunctionType(ir.VoidType(), [address.type, cgutils.int32_t, cgutils.int32_t, cgutils.int32_t])
        function = cgutils.get_or_insert_function(builder.module, declared, "llvm.prefetch.p0")
        for_reading, keep_in_every_cache, is_data = cgutils.int32_t(0), cgutils.int32_t(3), cgutils.int32_t(1)
        builder.call(function, [address, for_reading, keep_in_every_cache, is_data])

    return types.void(array, types.intp), emit


@intrinsic
def trailing_zeros(_: Any, word: Any) -> Any:
    """The number of zero bits below the lowest one; 64 for zero."""
    return types.int64(types.uint64), lambda _, builder, __, words: builder.cttz(words[0], cgutils.false_bit)


@intrinsic
def leading_zeros(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, words: builder.ctlz(words[0], cgutils.false_bit)


@intrinsic
def count_ones(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, words: builder.ctpop(words[0])


@intrinsic
def swap_bytes(_: Any, word: Any) -> Any:
    """Reverse a word's bytes, so that loaded words compare as their text does."""
    return types.uint64(types.uint64), lambda _, builder, __, words: builder.bswap(words[0])


@intrinsic
def get_address(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(emit_pointer(builder, *arguments, to=cgutils.intp_t), cgutils.intp_t)

    return types.int64(array, types.intp), emit


@intrinsic
def match_byte(_: Any, array: Any, index: Any, byte: Any) -> Any:
    """A word whose bit i says whether `array[index + i]` equals `byte`, for 64 bytes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), 64)
        loaded = builder.load(emit_pointer(builder, *arguments[:2], to=vector), align=1)
        return builder.bitcast(
            builder.icmp_unsigned("==", loaded, _emit_splat(builder, vector, arguments[2])), cgutils.intp_t
        )

    return types.uint64(array, types.intp, types.uint8), emit


@intrinsic
def count_32_below(_: Any, array: Any, limit: Any) -> Any:
    """How many of the first 32 uint32 values are below `limit`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(cgutils.int32_t, 32)
        loaded = builder.load(emit_pointer(builder, arguments[0], cgutils.intp_t(0), to=vector), align=4)
        is_below = builder.icmp_unsigned("<", loaded, _emit_splat(builder, vector, arguments[1]))
        return builder.zext(builder.ctpop(builder.bitcast(is_below, cgutils.int32_t)), cgutils.intp_t)

    return types.uint64(array, types.uint32), emit


@intrinsic
def is_among_32(_: Any, array: Any, value: Any) -> Any:
    """Whether one of the first 32 uint32 values equals `value`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(cgutils.int32_t, 8)
        values, is_equal = _emit_splat(builder, vector, arguments[1]), ir.VectorType(ir.IntType(1), 8)(None)
        for index in range(0, 32, 8):
            loaded = builder.load(emit_pointer(builder, arguments[0], cgutils.intp_t(index), to=vector), align=4)
            is_equal = builder.or_(is_equal, builder.icmp_unsigned("==", loaded, values))
        return builder.icmp_unsigned("!=", builder.bitcast(is_equal, ir.IntType(8)), ir.IntType(8)(0))

    return types.boolean(array, types.uint32), emit


@intrinsic
def decode_32_deltas(_: Any, data: Any, bit_offset: Any, width: Any, first: Any, out: Any) -> Any:
    """Write `first` and 31 more uint32 values, each 1 plus a bit-packed field of up to 14 bits above the previous."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, start, bits, first_value, target = arguments
        words, values = ir.VectorType(cgutils.intp_t, 4), ir.VectorType(cgutils.int32_t, 32)

        def shuffle(left: Any, right: Any, lanes: Any) -> Any:
            return builder.shuffle_vector(left, right, ir.VectorType(cgutils.int32_t, len(lanes))(list(lanes)))

        shifts, parts = builder.mul(_emit_splat(builder, words, bits), words([0, 1, 2, 3])), []
        for field in range(0, 32, 4):
            bit = builder.add(start, builder.mul(bits, cgutils.intp_t(field)))
            pointer = emit_pointer(builder, array, builder.lshr(bit, cgutils.intp_t(3)), to=cgutils.intp_t)
            word = builder.lshr(builder.load(pointer, align=1), builder.and_(bit, cgutils.intp_t(7)))
            parts.append(builder.lshr(_emit_splat(builder, words, word), shifts))
        while len(parts) > 1:
            parts = [shuffle(a, b, range(2 * a.type.count)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        mask = _emit_splat(
            builder,
            values,
            builder.sub(builder.shl(cgutils.int32_t(1), builder.trunc(bits, cgutils.int32_t)), cgutils.int32_t(1)),
        )
        sums = deltas = builder.add(builder.and_(builder.trunc(parts[0], values), mask), values([1] * 32))
        # Sklansky's prefix sum: in each round, the upper half of a group adds the last sum of its lower half.
        for half in 1, 2, 4, 8, 16:
            lanes = [(lane & -half) - 1 if lane & half else 32 + lane for lane in range(32)]
            sums = builder.add(sums, shuffle(sums, values(None), lanes))
        result = builder.add(
            builder.sub(sums, deltas), _emit_splat(builder, values, builder.trunc(first_value, cgutils.int32_t))
        )
        builder.store(result, emit_pointer(builder, target, cgutils.intp_t(0), to=values), align=4)

    return types.void(data, types.int64, types.int64, types.int64, out), emit


@intrinsic
def compare_32_bytes(_: Any, a: Any, a_index: Any, b: Any, b_index: Any) -> Any:
    """A bit for each of 32 pairs of bytes, set where they differ."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), 32)
        left = builder.load(emit_pointer(builder, *arguments[:2], to=vector), align=1)
        right = builder.load(emit_pointer(builder, *arguments[2:], to=vector), align=1)
        return builder.zext(builder.bitcast(builder.icmp_unsigned("!=", left, right), cgutils.int32_t), cgutils.intp_t)

    return types.uint64(a, types.intp, b, types.intp), emit


@intrinsic
def match_floats_at_least(_: Any, array: Any, index: Any, limit: Any) -> Any:
    """A word whose bit i says whether `array[index + i]` is at least `limit`, for 64 float32 values."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.FloatType(), 64)
        loaded = builder.load(emit_pointer(builder, *arguments[:2], to=vector), align=4)
        return builder.bitcast(
            builder.fcmp_ordered(">=", loaded, _emit_splat(builder, vector, arguments[2])), cgutils.intp_t
        )

    return types.uint64(array, types.intp, types.float32), emit


@intrinsic
def match_products_at_least(_: Any, array: Any, factors: Any, index: Any, limit: Any) -> Any:
    """Like `match_floats_at_least`, for `array[index + i] * factors[index + i]`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.FloatType(), 64)
        left = builder.load(emit_pointer(builder, arguments[0], arguments[2], to=vector), align=4)
        right = builder.load(emit_pointer(builder, *arguments[1:3], to=vector), align=4)
        limits = _emit_splat(builder, vector, arguments[3])
        return builder.bitcast(builder.fcmp_ordered(">=", builder.fmul(left, right), limits), cgutils.intp_t)

    return types.uint64(array, factors, types.intp, types.float32), emit


def _emit_splat(builder: Any, vector: Any, value: Any) -> Any:
    first = builder.insert_element(vector(ir.Undefined), value, cgutils.int32_t(0))
    return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, vector.count)(None))


@intrinsic
def rotate_left(_: Any, word: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word, bits = arguments
        return builder.or_(builder.shl(word, bits), builder.lshr(word, builder.sub(cgutils.intp_t(64), bits)))

    return types.uint64(types.uint64, types.uint64), emit


@intrinsic
def multiply_fold(_: Any, a: Any, b: Any) -> Any:
    """The two halves of a 128-bit product, combined: every bit of the result depends on both words."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(argument, wide) for argument in arguments))
        return builder.xor(
            builder.trunc(product, cgutils.intp_t), builder.trunc(builder.lshr(product, wide(64)), cgutils.intp_t)
        )

    return types.uint64(types.uint64, types.uint64), emit


@intrinsic
def select(_: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """A conditional expression for conditions that cannot be predicted: it never becomes a branch."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        chosen = builder.select(*arguments)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return types.int64(types.boolean, types.int64, types.int64), emit


@intrinsic
def call_log(_: Any, value: Any) -> Any:
    """The C library's `log`, which stays within its branch. LLVM computes `math.log` for all lanes of a vector loop."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        declared = ir.FunctionType(ir.DoubleType(), [ir.DoubleType()])
        return builder.call(cgutils.get_or_insert_function(builder.module, declared, "log"), arguments)

    return types.float64(types.float64), emit


@intrinsic
def is_rarely(_: Any, condition: Any) -> Any:
    """Return a condition that is almost never true. It stays a branch, so that later code does not wait for it."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with cgutils.if_unlikely(builder, arguments[0]):
            # An empty statement with side effects, which cannot become a conditional move.
            builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
        return arguments[0]

    return types.boolean(types.boolean), emit


@literal_intrinsic
def allocate_on_stack(_: Any, size: Any) -> Any:
    """An uninitialized byte array of a constant size, valid until the calling function returns."""
    array_type = types.uint8[::1]

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.goto_entry_block():
            data = builder.alloca(ir.IntType(8), size.literal_value)
            data.align = 64
        return lowering.emit_array(context, builder, array_type, data, cgutils.intp_t(size.literal_value))

    return array_type(size), emit


@intrinsic
def reinterpret(_: Any, array: Any, dtype: Any) -> Any:
    """`array.view(dtype)`, which takes numba a fifth of a second to compile for each pair of types."""
    view_type = dtype.instance_type[::1]

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data, length = lowering.emit_fields(builder, arguments[0])
        source_bytes, item_bytes = (cgutils.intp_t(each.dtype.bitwidth // 8) for each in (array, view_type))
        length = builder.udiv(builder.mul(length, source_bytes), item_bytes)
        return lowering.emit_array(context, builder, view_type, data, length)

    return view_type(array, dtype), emit
