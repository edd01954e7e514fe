"""The entry point of `keywords`, and the top terms of every document."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from streamidx.errors import OptionError
from streamidx.execution.progress import ProgressCallback
from streamidx.kernels.sparse import compute_offsets
from streamidx.keyword_extraction.groups import GroupKeywords, compute_group_keywords, parse_labels
from streamidx.options import MB, Running, Similarity
from streamidx.postings.reader import ShardReader
from streamidx.reader.index_reader import IndexReader
from streamidx.reader.shard_stream import ShardStream
from streamidx.search.keywords import TopTerms, select_top_terms
from streamidx.storage.outputs import stage_output_file
from streamidx.storage.parquet_output import COPY_COUNT, split_rows, write_parquet

_SCHEMA = pa.schema(
    {"id": pa.large_string(), "row": pa.int64(), "rank": pa.int64(), "term": pa.large_string(), "weight": pa.float32()}
)
# Keywords per output batch, and the peak bytes of resolving their terms and writing them.
_BATCH_ROWS, _WRITING_BYTES = 1 << 17, 48 * MB
# Working memory per selected keyword while its shard is processed.
_BYTES_PER_KEYWORD = 32


def keywords(
    reader: IndexReader,
    path: Path | None,
    by: Any,
    k: int,
    running: Running,
    overwrite: bool,
    progress: ProgressCallback | None,
) -> pa.Table | Path:
    k = Similarity(k=k).k or 10
    if not isinstance(by, str | None):
        by = parse_labels(by, reader.document_count)
    with ShardStream(reader, running, progress) as stream:
        if path is None:
            if by is None:
                raise OptionError(
                    "keywords needs a file to write to, or by=COLUMN. For one document, use index.keywords(id)."
                )
            return compute_group_keywords(stream, by, k).to_table(stream)
        with stage_output_file(path, overwrite) as staged_path:
            if by is None:
                _write_document_keywords(stream, staged_path, k)
            else:
                _write_group_keywords(stream, staged_path, compute_group_keywords(stream, by, k))
    return path


def _write_group_keywords(stream: ShardStream, path: Path, keywords: GroupKeywords) -> None:
    row_bytes = keywords.measure_rows()
    stream.check_available(keywords.nbytes + COPY_COUNT * int(row_bytes.max(initial=0)))
    batches = map(keywords.read_batch, split_rows(row_bytes + _BYTES_PER_KEYWORD))
    write_parquet(path, keywords.read_batch(slice(0)).schema, batches)


def _write_document_keywords(stream: ShardStream, path: Path, k: int) -> None:
    keyword_counts = (min(shard.postings.posting_count, k * shard.row_count) for shard in stream.shards)
    keyword_bytes = _BYTES_PER_KEYWORD * max(keyword_counts, default=0)
    stream.reserve(_WRITING_BYTES + keyword_bytes)
    max_in_flight = min(stream.available_bytes // max(1, stream.max_block_bytes + keyword_bytes), stream.workers + 1)
    write_parquet(path, _SCHEMA, _iter_batches(stream, k, max_in_flight))


def _iter_batches(stream: ShardStream, k: int, max_in_flight: int) -> Iterator[pa.RecordBatch]:
    vocabulary, documents, scheme = stream.reader.vocabulary, stream.reader.documents, stream.reader.scheme

    def select_keywords(shard: ShardReader) -> TopTerms:
        rows, lengths, term_ids = shard.read_rows()
        top_terms = select_top_terms(scheme, rows, lengths, vocabulary.read_df(term_ids), k)
        return top_terms._replace(terms=term_ids[top_terms.terms])

    first_row = 0
    for sizes, term_ids, weights in stream.track_progress(
        "Choosing keywords", stream.map_in_order(select_keywords, stream.shards, max_in_flight)
    ):
        offsets = compute_offsets(sizes)
        for start in range(0, len(weights), _BATCH_ROWS):
            positions = np.arange(start, min(start + _BATCH_ROWS, len(weights)))
            local_rows = offsets.searchsorted(positions, "right") - 1
            rows, ranks = local_rows + first_row, positions - offsets[local_rows] + 1
            row_bytes = documents.read_id_lengths(rows) + vocabulary.read_term_lengths(term_ids[positions])
            stream.check_available(max(0, COPY_COUNT * int(row_bytes.max()) - _WRITING_BYTES))
            for batch in split_rows(row_bytes):
                ids, terms = documents.scan_ids(rows[batch]), vocabulary.read_terms(term_ids[positions[batch]])
                yield pa.record_batch(
                    [ids, rows[batch], ranks[batch], terms, weights[positions[batch]]], schema=_SCHEMA
                )
                del ids, terms
        first_row += len(sizes)
        del term_ids, weights
