"""The postings and weights files against the matrix that they were written from."""

import numpy as np
import pytest

from streamidx.kernels.jit import kernel
from streamidx.kernels.record_table import get_record
from streamidx.kernels.sparse import Sparse, compute_offsets
from streamidx.kernels.types import I64, U8, U32
from streamidx.options import Weighting
from streamidx.postings.encoding import MAX_ROWS, MIN_LONG_LIST, encode_postings, write_postings
from streamidx.postings.gamma import encode_gamma
from streamidx.postings.lists import (
    ShardView,
    get_count_cap,
    get_list_data,
    open_posting_list,
    read_block,
    read_dense_block,
)
from streamidx.postings.norms import compute_norms
from streamidx.postings.reader import ShardReader
from streamidx.postings.term_ids import encode_term_ids, find_blocks, renumber_blocks, take_blocks
from streamidx.postings.weights import Weights, write_weights
from streamidx.storage.directory import Directory
from streamidx.weighting import make_scheme

ROW_COUNTS = [1, 63, 1000, 20_001, MAX_ROWS]
COUNTS_AROUND_CAPS = [2, 3, 4, 5, 14, 15, 16, 17, 254, 255, 256, 70_000]


def generate_lists(rng, row_count, list_count=150):
    """Lists of every encoding, uniform or clustered, whose counts exceed 1 never, rarely or often."""
    sizes = [1, 1, 2, 5, 63, 64, 65, 1023, 1024, row_count // 7 + 1, row_count // 5 + 1, row_count]
    rows, counts = [], []
    for size in np.minimum(row_count, rng.choice(sizes, list_count)):
        width = rng.choice([size, min(2 * size, row_count), row_count])
        rows.append(np.sort(rng.choice(width, size, replace=False)) + rng.choice([0, row_count - width]))
        is_above_1 = rng.random(size) < rng.choice([0, 0.002, 0.5])
        counts.append(np.where(is_above_1, rng.choice(COUNTS_AROUND_CAPS, size), 1))
    offsets = compute_offsets([len(list_rows) for list_rows in rows])
    return Sparse(offsets, np.concatenate(rows).astype(np.uint32), np.concatenate(counts).astype(np.uint32))


@pytest.fixture(scope="module", params=ROW_COUNTS)
def written(request, tmp_path_factory):
    """A shard's reader, and the lists, row lengths, term ids and df that it was written from."""
    row_count, directory = request.param, Directory(tmp_path_factory.mktemp("shard"))
    rng = np.random.default_rng(row_count)
    lists = generate_lists(rng, row_count)
    lengths = np.bincount(lists.indices, lists.counts, row_count).astype(np.int64)
    term_ids = np.cumsum(rng.choice([1, 1, 1, 2, 300, 2**24], lists.size)) - 1
    df = rng.choice([1, 2, 3, 4, 2**32 - 1], lists.size)
    return write_shard(directory, lists, lengths, term_ids, df), lists, lengths, term_ids, df


def write_shard(directory, lists, lengths, term_ids, df):
    scheme = make_scheme(Weighting(), len(lengths))
    norms, _ = compute_norms(scheme, encode_postings(lists, len(lengths)), lengths, np.ones(lists.size))
    weights = write_weights(directory, Weights(encode_term_ids(term_ids), *norms), encode_gamma(df))
    return ShardReader(directory, write_postings(directory, lists, lengths), weights)


def to_matrix(lists, row_count):
    matrix = np.zeros((lists.size, row_count), np.uint32)
    matrix[np.repeat(np.arange(lists.size), np.diff(lists.offsets)), lists.indices] = lists.counts
    return matrix


def test_a_shard_round_trips(written):
    shard, lists, lengths, term_ids, df = written
    actual_lists, *actual = shard.read_postings()
    for actual_array, expected in zip(
        (*actual_lists, *actual, shard.read_df()), (*lists, lengths, term_ids, df), strict=True
    ):
        np.testing.assert_array_equal(actual_array, expected)


def test_a_shard_without_terms_round_trips(tmp_path):
    directory, lengths, no_ids = Directory(tmp_path), np.zeros(3, np.int64), np.empty(0, np.int64)
    lists = Sparse(np.zeros(1, np.int64), np.empty(0, np.uint32), np.empty(0, np.uint32))
    shard = write_shard(directory, lists, lengths, no_ids, no_ids)
    assert shard.read_postings().lists.size == shard.read_term_range(0, 9).lists.size == len(shard.read_df()) == 0
    assert shard.read_counts(np.array([0]), np.array([2], np.uint32)).tolist() == [[0]]


@pytest.mark.parametrize("tf", ["count", "log"])
def test_norms_and_bounds_equal_those_of_the_decoded_lists(written, tf):
    _, lists, lengths, _, _ = written
    matrix, idfs = to_matrix(lists, len(lengths)), np.random.default_rng(0).choice([0, 0.3, 1, 7.1], lists.size)
    scheme = make_scheme(Weighting(tf=tf), len(lengths))
    norms, nonzero_count = compute_norms(scheme, encode_postings(lists, len(lengths)), lengths, idfs)
    squares, bounds = np.zeros(len(lengths)), []
    for counts, idf in zip(matrix, idfs, strict=True):
        rows = np.flatnonzero(counts)
        tfs = 1 + np.log(counts[rows]) if tf == "log" else counts[rows]
        squares[rows] += (tfs * idf) ** 2
        if len(rows) >= MIN_LONG_LIST:
            bounds.append([max(tfs * norms.inverse_norms[rows]), counts.max(), min(lengths[rows] / counts[rows])])
    exact = norms.inverse_norms * (1 + norms.norm_remainders * 2.0**-38)
    np.testing.assert_allclose(exact**2 * squares, squares > 0, rtol=2**-37)
    np.testing.assert_allclose(np.transpose(norms.bounds), np.reshape(bounds, (-1, 3)), rtol=2**-23)
    assert nonzero_count == np.count_nonzero(matrix[idfs > 0])


@pytest.mark.parametrize("change_count", [0, 1, 5, 300])
def test_renumbering_the_changed_blocks_equals_encoding_all_ids(change_count):
    rng = np.random.default_rng(change_count)
    for size in (0, 1, 64, 65, 1000):
        ids = np.cumsum(rng.choice([1, 1, 2, 50], size)) - 1
        inserted = np.sort(rng.integers(0, ids.max(initial=0) + 2, change_count))
        encoded = encode_term_ids(ids)
        blocks = find_blocks(encoded, inserted, inserted + 1)
        old_ids = take_blocks(encoded, blocks)
        actual = renumber_blocks(encoded, blocks, old_ids + inserted.searchsorted(old_ids, "right"))
        assert len(blocks) <= change_count
        np.testing.assert_equal(actual, encode_term_ids(ids + inserted.searchsorted(ids, "right")))


def test_a_term_range_has_exactly_its_lists(written):
    shard, lists, _, term_ids, _ = written
    matrix = to_matrix(lists, shard.row_count)
    bounds = [0, *term_ids[[1, 16, 63, 64, 128]], term_ids[63] + 1, term_ids[-1], term_ids[-1] + 1, 2**33]
    for start, stop in np.sort(np.random.default_rng(0).choice(bounds, (25, 2))).tolist():
        actual, is_in_range = shard.read_term_range(start, stop), (term_ids >= start) & (term_ids < stop)
        assert np.array_equal(actual.term_ids, term_ids[is_in_range])
        assert np.array_equal(to_matrix(actual.lists, shard.row_count), matrix[is_in_range])


@pytest.mark.parametrize("lookup_count", [3, MAX_ROWS])
def test_lookups_give_true_counts(written, lookup_count):
    shard, lists, _, term_ids, _ = written
    rows = np.random.default_rng(0).permutation(shard.row_count)[:lookup_count].astype(np.uint32)
    assert np.array_equal(shard.read_counts(term_ids, rows), to_matrix(lists, shard.row_count)[:, rows])
    assert not shard.read_counts(np.setdiff1d([-1, *term_ids - 1, *term_ids + 1], term_ids), rows).any()


def test_a_row_has_the_terms_whose_lists_contain_it(written):
    shard, lists, _, term_ids, _ = written
    matrix = to_matrix(lists, shard.row_count)
    for row in (0, shard.row_count // 2, shard.row_count - 1):
        actual_ids, actual_counts = shard.read_row_terms(row)
        assert np.array_equal(actual_ids, term_ids[matrix[:, row] > 0])
        assert np.array_equal(actual_counts, matrix[matrix[:, row] > 0, row])


@kernel
def read_in_blocks(shard_table: I64, term_id: int, block_size: int, buffer: U8, rows: U32, counts: U32) -> int:
    """Return the list's count cap."""
    shard = get_record(shard_table, 0, ShardView)
    posting_list, _ = open_posting_list(shard, term_id)
    if posting_list.is_dense:
        size, row_count = 0, shard.row_count
        for start in range(0, row_count, block_size):
            stop = min(start + block_size, row_count)
            row_range, dense_counts = read_dense_block(get_list_data(shard), posting_list, start, stop)
            for i, row in enumerate(row_range):
                if dense_counts[i]:
                    rows[size], counts[size], size = row, dense_counts[i], size + 1
        return get_count_cap(posting_list)
    for start in range(0, posting_list.length, block_size):
        stop = min(start + block_size, posting_list.length)
        block_rows, block_counts = read_block(get_list_data(shard), posting_list, start, stop, buffer)
        for i in range(len(block_rows)):
            rows[start + i], counts[start + i] = block_rows[i], block_counts[i]
    return get_count_cap(posting_list)


@pytest.mark.parametrize("block_size", [1, 37, 2048])
def test_blocks_start_at_any_posting_and_stay_within_the_documented_buffer(written, block_size):
    shard, lists, _, term_ids, _ = written
    buffer_size = 3 * block_size + 512
    buffer = np.zeros(buffer_size + 256, np.uint8)
    for term_id, start, stop in zip(term_ids, lists.offsets, lists.offsets[1:], strict=False):
        rows, counts = np.zeros((2, stop - start), np.uint32)
        cap = read_in_blocks(shard.view_table, term_id, block_size, buffer[:buffer_size], rows, counts)
        assert np.array_equal(rows, lists.indices[start:stop])
        assert np.array_equal(counts, np.minimum(lists.counts[start:stop], cap))
    assert not buffer[buffer_size:].any()
