"""Unicode normalization and case folding of UTF-8 text into a window: a buffer of tokens separated by spaces.

Separators become spaces, and each row ends with a ROW_END_BYTE token, so the tokenizer only splits at spaces.
Scripts without spaces become unigrams and bigrams: "Hi, 蓝色鲸" folds to "hi  蓝 蓝色 色 色鲸 鲸", up to extra spaces.
"""

from typing import Any, NamedTuple

from streamidx.analysis.character_tables import (
    ATTACHES,
    CAPITAL_SIGMA,
    CASE_IGNORABLE,
    CASED,
    EXPANDS,
    KNOWN,
    LENGTH_SHIFT,
    MAX_CLUSTER_BYTES,
    MAX_EXPANSION_BYTES,
    UNSPACED,
    FoldTables,
)
from streamidx.analysis.code_points import decode_character
from streamidx.analysis.term_hash_table import ROW_END_BYTE, TABLE_FULL, find_or_add, hash_bytes
from streamidx.kernels.intrinsics import emit_pointer, match_byte, prefetch, store_word, trailing_zeros
from streamidx.kernels.jit import inline, intrinsic, ir, subroutine, types
from streamidx.kernels.strings import copy_bytes
from streamidx.kernels.types import I32, I64, U8, int64, uint64

BLOCK_BYTES = 64  # one for each bit of a 64-bit mask
SPACE = 32
# The first and last byte of each range of ASCII that tokens consist of, without and with `keep_symbols`.
_WORD_RANGES = (b"az", b"AZ", b"09", b"__")
_SYMBOL_RANGES = (b"\x00\x08", b"\x0e\x1b", b"!~", b"\x7f\x7f")

# Indices into `cursor`, the state from which `fold_window` resumes after returning to Python.
ROW, POSITION, FILLED, PREVIOUS_START, PREVIOUS_LENGTH, UNKNOWN_OFFSET = range(6)
FOLD_CURSOR_SIZE = 6
# Statuses: the window is complete, a character or a cluster is missing from the tables, or the window must grow.
FOLDED, NEEDS_CHARACTER, NEEDS_CLUSTER, NEEDS_WINDOW = range(4)
# The most bytes that one iteration writes: a cluster's fragments, each as a unigram and in two bigrams.
WINDOW_SLACK = 4 * MAX_EXPANSION_BYTES

# Bytes: one window, so that the next one's text loads while this one's tokens are looked up.
_PREFETCH_DISTANCE = 1 << 13
_ROW_END_TOKEN = int.from_bytes(bytes([SPACE, ROW_END_BYTE, SPACE]), "little")
_SIGMA_TO_FINAL = int.from_bytes("σ".encode(), "little") ^ int.from_bytes("ς".encode(), "little")


class TextBatch(NamedTuple):
    """Row r is `data[offsets[r]:offsets[r + 1]]`, in valid UTF-8. Nothing past `data` is read."""

    offsets: I64
    data: U8


def _splat(byte: int) -> Any:
    return ir.VectorType(ir.IntType(8), BLOCK_BYTES)([byte] * BLOCK_BYTES)


@intrinsic
def fold_ascii(_: Any, source: Any, start: Any, target: Any, offset: Any, lowercase: Any, keep_symbols: Any) -> Any:
    """Fold BLOCK_BYTES bytes with SIMD and no bounds check. Return a bit mask of the bytes that are not ASCII."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        block = builder.load(emit_pointer(builder, *arguments[:2], to=_splat(0).type), align=1)

        def emit_is_in_range(low: Any, high: Any) -> Any:
            return builder.icmp_unsigned("<=", builder.sub(block, low), builder.sub(high, low))

        # The flags select constants only. LLVM compiles a select between two vectors of comparisons to scalar code.
        case_bit = builder.select(arguments[4], _splat(32), _splat(0))
        is_token_byte = ir.VectorType(ir.IntType(1), BLOCK_BYTES)(None)
        for symbol_range, word_range in zip(_SYMBOL_RANGES, _WORD_RANGES, strict=True):
            bounds = (
                builder.select(arguments[5], _splat(symbol), _splat(word))
                for symbol, word in zip(symbol_range, word_range, strict=True)
            )
            is_token_byte = builder.or_(is_token_byte, emit_is_in_range(*bounds))
        cased = builder.or_(block, builder.select(emit_is_in_range(*map(_splat, b"AZ")), case_bit, _splat(0)))
        folded = builder.select(is_token_byte, cased, _splat(SPACE))
        builder.store(folded, emit_pointer(builder, *arguments[2:4], to=block.type), align=1)
        return builder.bitcast(builder.icmp_signed("<", block, _splat(0)), ir.IntType(BLOCK_BYTES))

    return types.uint64(source, types.intp, target, types.intp, types.boolean, types.boolean), emit


@inline
def _read_entry(characters: I64, text: U8, offset: int) -> tuple[int, int]:
    """Decode the UTF-8 character at `offset`. Return its table entry and the offset of the next character."""
    code_point, next_offset = decode_character(text, offset)
    return characters[uint64(code_point)], next_offset


@subroutine
def _find_case_context(characters: I64, text: U8, offset: int, stop: int, step: int) -> tuple[int, int]:
    """Return the entry and offset of the nearest character, in direction `step`, that is not CASE_IGNORABLE."""
    while offset != stop:
        if text[offset] & 0xC0 != 0x80:
            entry, _ = _read_entry(characters, text, offset)
            if not entry & CASE_IGNORABLE:
                return entry, offset
        offset += step
    return KNOWN, offset


@inline
def _start_bigram(window: U8, filled: int, previous_start: int, previous_length: int) -> int:
    """Before an unspaced character, write the first half of its bigram or, if there is none, a separator."""
    if previous_length:
        copy_bytes(window, previous_start, previous_length, window, filled)
        return filled + previous_length
    window[uint64(filled)] = SPACE
    return filled + 1


@subroutine
def _find_cluster(tables: FoldTables, text: U8, start: int, end: int, scratch: U8) -> int:
    # Copy to `scratch`, because hashing loads whole words and `text` has no padding.
    for i in range(end - start):
        scratch[i] = text[start + i]
    return find_or_add(tables.clusters, scratch, int64(0), end - start, hash_bytes(scratch, int64(0), end - start))


@subroutine
def _write_expansion(
    expansion: U8, window: U8, filled: int, previous_start: int, previous_length: int
) -> tuple[int, int, int]:
    offset = int64(0)
    while offset < len(expansion):
        unspaced, length = expansion[offset], int64(expansion[offset + 1])
        if unspaced:
            filled = _start_bigram(window, filled, previous_start, previous_length)
        for _ in range(2 if unspaced and previous_length else 1):
            copy_bytes(expansion, offset + 2, length, window, filled)
            window[filled + length] = SPACE
            previous_start, filled = filled, filled + length + unspaced
        offset, previous_length = offset + 2 + length, length * unspaced
    return filled, previous_start, previous_length


@subroutine
def fold_window(texts: TextBatch, tables: FoldTables, cursor: I64, window: U8, target_bytes: int, origins: I32) -> int:
    """Fold `texts` into `window`, up to the first token boundary after `target_bytes`, and return a status.

    Each iteration consumes a row end, a block of ASCII or one cluster. On a NEEDS_ status, the caller supplies what
    is missing and calls again with the same `cursor`.

    For highlighting, a non-empty `origins` receives the text offset of the cluster that produced each window byte.
    It must be as long as `window`.
    """
    offsets, text = texts
    characters, expansions = tables.characters, tables.expansions
    # `position` is the read offset in `text`; `filled` is the write offset in `window`.
    row, position, filled = cursor[ROW], cursor[POSITION], cursor[FILLED]
    # The window span of the last character if it was unspaced, and so starts a bigram. Otherwise the length is 0.
    previous_start, previous_length = cursor[PREVIOUS_START], cursor[PREVIOUS_LENGTH]
    last_block = len(text) - BLOCK_BYTES - 1
    status = FOLDED
    while row < len(offsets) - 1:
        end = offsets[uint64(row + 1)]
        if filled >= target_bytes:
            if window[filled - 1] == SPACE:
                break
            if filled + WINDOW_SLACK > len(window):
                status = NEEDS_WINDOW
                break

        if position == end:
            store_word(window, filled, _ROW_END_TOKEN)
            if len(origins):
                origins[filled] = origins[filled + 1] = origins[filled + 2] = position
            row, filled, previous_length = row + 1, filled + 3, 0
            continue

        # Fast path: fold a whole block, and keep its ASCII prefix.
        if position <= last_block and text[uint64(position)] | text[uint64(position + 1)] < 0x80:
            prefetch(text, position + _PREFETCH_DISTANCE)
            non_ascii_mask = fold_ascii(text, position, window, filled, tables.lowercase, tables.keep_symbols)
            # Leave the last ASCII character, since a combining mark may follow it.
            byte_count = min(trailing_zeros(non_ascii_mask) - 1, end - position)
            if filled >= target_bytes:
                byte_count = min(byte_count, trailing_zeros(match_byte(window, filled, SPACE)) + 1)
            for i in range(BLOCK_BYTES if len(origins) else 0):
                origins[uint64(filled + i)] = position + i
            position, filled, previous_length = position + byte_count, filled + byte_count, 0
            continue

        # Slow path. Find the end of the cluster; an entry of 0 is a character that is not in the table yet.
        entry, cluster_end = _read_entry(characters, text, position)
        unknown_offset = -1 if entry else position
        while cluster_end < end and cluster_end - position <= MAX_CLUSTER_BYTES - 4:
            next_entry, next_end = _read_entry(characters, text, cluster_end)
            if not next_entry & ATTACHES:
                unknown_offset = unknown_offset if next_entry or not entry else cluster_end
                break
            entry, cluster_end = entry | EXPANDS, next_end
        if entry & CAPITAL_SIGMA:  # As in str.lower(): ς after a cased letter and before none, otherwise σ.
            left, left_offset = _find_case_context(characters, text, position - 1, offsets[row] - 1, int64(-1))
            right, right_offset = _find_case_context(characters, text, cluster_end, end, int64(1))
            if not (left and right):
                unknown_offset = right_offset if left else left_offset
            elif left & CASED and not right & CASED:
                entry ^= _SIGMA_TO_FINAL
        if unknown_offset >= 0:
            cursor[UNKNOWN_OFFSET], status = unknown_offset, NEEDS_CHARACTER
            break

        # Write the folded cluster.
        output_start, bigram_source = filled, previous_start if previous_length else -1
        length = entry >> LENGTH_SHIFT & 0xFF
        if not entry & (EXPANDS | UNSPACED):  # The entry holds the folded bytes.
            store_word(window, filled, entry)
            filled, previous_length, bigram_source = filled + length, 0, -1
        elif not entry & EXPANDS:  # Unspaced: the bigram with the previous character, then the unigram.
            filled = _start_bigram(window, filled, previous_start, previous_length)
            store_word(window, filled, entry)
            if previous_length:
                window[uint64(filled + length)] = SPACE
                filled += length + 1
                store_word(window, filled, entry)
            window[uint64(filled + length)] = SPACE
            filled, previous_start, previous_length = filled + length + 1, filled, length
        else:  # Several characters, or a long folded form: copy it from the cluster cache.
            cluster_id = _find_cluster(tables, text, position, cluster_end, window[filled:])
            if cluster_id == TABLE_FULL or not tables.expansion_ends[cluster_id]:
                status = NEEDS_CLUSTER
                break
            expansion = expansions[max(1, tables.expansion_ends[cluster_id - 1]) : tables.expansion_ends[cluster_id]]
            bigram_source = bigram_source if len(expansion) and expansion[0] else -1
            filled, previous_start, previous_length = _write_expansion(
                expansion, window, filled, previous_start, previous_length
            )
        if len(origins):
            for offset in range(output_start, filled):
                origins[offset] = position
            if bigram_source >= 0:  # A bigram starts where its first character does.
                origins[output_start] = origins[bigram_source]
        position = cluster_end

    cursor[ROW], cursor[POSITION], cursor[FILLED] = row, position, filled
    cursor[PREVIOUS_START], cursor[PREVIOUS_LENGTH] = previous_start, previous_length
    return status
