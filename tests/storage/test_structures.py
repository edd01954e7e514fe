import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from streamidx.errors import DamagedIndexError
from streamidx.kernels.jit import kernel
from streamidx.kernels.sparse import partition_positions
from streamidx.kernels.strings import PADDING, allocate_strings, strings_from_bytes
from streamidx.kernels.types import U8
from streamidx.storage.checksums import BLOCK_BYTES, compute_checksums
from streamidx.storage.directory import Directory
from streamidx.storage.front_coding import decode_range, encode_strings
from streamidx.storage.lz4 import ARROW_CODEC, decompress_lz4
from streamidx.storage.small_integers import decode_integers, encode_integers

# Few letters and long repeats, so that neighbours share prefixes of every length.
WORDS = st.builds(
    lambda n, end: b"a" * n + end.encode(), st.sampled_from([0, 1, 7, 16, 130]), st.text("a\0bé", max_size=4)
)


def write_and_view(path, record):
    directory = Directory(path)
    file = directory.open(directory.write_arrays("terms", {"record": record}))
    return file, file.view_record("record", type(record))


def to_byte_strings(strings):
    return [text.encode() for text in strings.to_arrow().to_pylist()]


def test_block_checksums_are_xxh64():
    data = np.random.default_rng(0).integers(0, 256, 2 * BLOCK_BYTES + 64, np.uint8)
    checksums = np.empty(3, np.uint64)
    compute_checksums(data, checksums)
    assert checksums.tolist() == [xxhash.xxh64_intdigest(data[i * BLOCK_BYTES :][:BLOCK_BYTES]) for i in range(3)]


def test_threads_that_read_a_footer_concurrently_get_one_verifier(tmp_path, monkeypatch):
    """Kernels hold its address, so none may be replaced and freed."""
    directory, barrier = Directory(tmp_path), threading.Barrier(2, timeout=10)
    file = directory.open(directory.write_arrays("scratch", {"values": np.arange(3)}))
    monkeypatch.setattr(file, "prefetch_footer", barrier.wait)
    with ThreadPoolExecutor(2) as executor:
        first, second = executor.map(lambda _: file.verifier, range(2))
    assert first is second is file.verifier


def test_only_the_damaged_block_is_refused(tmp_path):
    values = np.arange(200_000)
    ref = Directory(tmp_path).write_arrays("map", {"values": values})
    content = bytearray((tmp_path / ref.name).read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / ref.name).write_bytes(content)
    file = Directory(tmp_path).open(ref)
    assert np.array_equal(file.verify(file.view("values")[:50_000]), values[:50_000])
    for _ in range(2):
        with pytest.raises(DamagedIndexError, match=ref.name):
            file.read("values")


@settings(max_examples=60)
@given(words=st.lists(WORDS, min_size=1, max_size=70), data=st.data())
def test_front_coded_strings_decode_from_any_position(tmp_path, words, data):
    file, encoded = write_and_view(tmp_path, encode_strings(strings_from_bytes(words)))
    start = data.draw(st.integers(0, len(words) - 1))
    out = allocate_strings(len(words) - start, sum(map(len, words)))
    decode_range(file.verifier, encoded, start, out)
    assert to_byte_strings(out) == words[start:]


@kernel
def decompress(source: U8, start: int, stop: int, out: U8) -> int:
    return decompress_lz4(source, start, stop, out)


def test_lz4_blocks_decompress_with_any_distance_and_length():
    rng = np.random.default_rng(0)
    for period in [*range(1, 20), 269, 270, 271, 600]:
        for length in (1, 14, 15, 16, 40, 280, 281, 2000):
            content = (rng.bytes(period) * length)[:length] + rng.bytes(period)
            block = pa.Codec(ARROW_CODEC).compress(content, asbytes=True)
            out = np.empty(len(content) + PADDING, np.uint8)
            size = decompress(np.frombuffer(block + bytes(PADDING), np.uint8), 0, len(block), out)
            assert out[:size].tobytes() == content


def test_small_integers_hold_any_value(tmp_path):
    values = np.array([0, 254, 255, 256, -1, 2**40, 7])
    file, numbers = write_and_view(tmp_path, encode_integers(values))
    assert decode_integers(file, numbers, 3, np.empty(4, np.int64)).tolist() == [256, -1, 2**40, 7]


def test_positions_past_32_bits_do_not_wrap():
    sizes = np.array([2**31 - 1, 2**31 - 1, 10], np.int32)
    actual = [
        (part, offsets.tolist()) for part, _, offsets in partition_positions(sizes, np.array([5, 2**31, 2**32 + 1]))
    ]
    assert actual == [(0, [5]), (1, [1]), (2, [3])]
