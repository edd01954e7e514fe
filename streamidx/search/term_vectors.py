"""A row's terms and counts, which the index does not store by row.

A scan of the row's shard finds them. For a short row, it is faster to analyze the stored text and look those terms up
in the postings. The text only proposes terms: they are all of the row's if their counts add up to its length.
"""

from typing import NamedTuple

import numpy as np

from streamidx.analysis import Analyzer
from streamidx.kernels.types import I64, U32
from streamidx.postings.reader import ShardReader
from streamidx.reader.index_reader import IndexReader

# The time to read a text, and to analyze and look up one of its tokens, in postings that a scan reads in that time.
_TEXT_COST, _TOKEN_COST = 30_000, 150


class TermVector(NamedTuple):
    term_ids: I64  # ascending, pruned ones included
    counts: U32
    df: I64  # 0 for a pruned term


def is_short_row(shard: ShardReader, length: int) -> bool:
    """Return whether analyzing a row of `length` tokens is faster than scanning its shard."""
    return _TEXT_COST + _TOKEN_COST * length < shard.postings.posting_count


def read_term_vector(reader: IndexReader, analyzer: Analyzer | None, row: int) -> TermVector:
    """The result does not depend on `analyzer`. It is found fastest with the index's own."""
    shard = reader.shards[reader.find_shard(row)]
    length = shard.read_length(row - shard.first_row)
    if analyzer and reader.documents.has_text and is_short_row(shard, length):
        vector = _look_up_text_terms(reader, analyzer, shard, row)
        if vector.counts.sum() == length:
            return vector
    term_ids, counts = shard.read_row_terms(row - shard.first_row)
    return TermVector(term_ids, counts, reader.vocabulary.read_df(term_ids))


def _look_up_text_terms(reader: IndexReader, analyzer: Analyzer, shard: ShardReader, row: int) -> TermVector:
    text = reader.documents.read_texts(np.array([row]))[0].as_py() or ""
    term_ids, _, df = reader.vocabulary.find(analyzer.count_strings([text]).terms)
    counts = shard.read_counts(term_ids, np.array([row - shard.first_row], np.uint32)).ravel()
    (in_row,) = counts.nonzero()
    return TermVector(term_ids[in_row], counts[in_row], df[in_row])
