"""Arrow IPC reader: the stream format, as Hugging Face saves it, and the file format, which is Feather version 2."""

import heapq
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from streamidx.errors import InputError
from streamidx.options import MB
from streamidx.sources.columns import ColumnMapping, select_schema_columns
from streamidx.sources.range_index import add_range_columns, add_range_fields, read_range_indexes
from streamidx.sources.records import Gap, ReadJob, Records, make_records
from streamidx.sources.source import open_random_access, translate_read_errors
from streamidx.sources.table_file import TableFile, fits_budget, make_budget_error

_FILE_MAGIC, _FEATHER_V1_MAGIC = b"ARROW1", b"FEA1"
_CONTINUATION = -1
# From Arrow's File.fbs and Message.fbs: field numbers of Footer, Message, DictionaryBatch and RecordBatch.
_DICTIONARY_BLOCKS, _BATCH_BLOCKS = 2, 3
_HEADER_TYPE, _HEADER, _BODY_LENGTH = 1, 2, 3
_DICTIONARY_DATA = 1
_ROW_COUNT, _BUFFERS, _COMPRESSION = 0, 2, 3
_SCHEMA_MESSAGE, _DICTIONARY_MESSAGE = 1, 2
# Larger metadata is a sign of another format: a schema of 100,000 columns takes less.
_MAX_METADATA_BYTES = 64 * MB


class _Message(NamedTuple):
    stop: int  # offset in the file
    row_count: int  # 0 for a schema or a dictionary
    decoded_bytes: int
    compressed_bytes: int


def plan_file(job: ReadJob, gaps: Sequence[Gap]) -> TableFile:
    """A record batch is decoded whole, so measure them all before any is read."""
    with translate_read_errors(job.source), open_random_access(job.source) as file:
        messages = _list_messages(job, file)
    # A batch is still referenced while the next is read, and dictionaries are held throughout.
    overhead = sum(heapq.nlargest(2, (message.decoded_bytes for message in messages if message.row_count)))
    overhead += sum(message.decoded_bytes for message in messages if not message.row_count)
    overhead += max((message.compressed_bytes for message in messages), default=0)
    if not fits_budget(job, overhead):
        largest = max(message.decoded_bytes for message in messages)
        problem = f"{job.source.name}: a record batch of {largest / MB:,.0f} MB has to be read whole"
        raise make_budget_error(job, overhead, problem, "write the file with smaller record batches")
    return TableFile(job, gaps, _iter_records, sum(message.decoded_bytes for message in messages), overhead)


def read_column_mapping(job: ReadJob) -> ColumnMapping:
    with translate_read_errors(job.source), open_random_access(job.source) as file:
        return _select_columns(job, file)[0]


def _select_columns(job: ReadJob, file: Any) -> tuple[ColumnMapping, dict[str, range], int]:
    """Also return the pandas range indexes and the row count."""
    row_count = sum(message.row_count for message in _list_messages(job, file))
    schema = _open_reader(file).schema
    ranges = read_range_indexes(schema, row_count)
    return select_schema_columns(job.source, add_range_fields(ranges, schema), job.reading), ranges, row_count


def _open_reader(file: Any, included_fields: list[int] | None = None) -> Any:
    open_format = pa.ipc.open_file if file.read_at(len(_FILE_MAGIC), 0) == _FILE_MAGIC else pa.ipc.open_stream
    file.seek(0)
    return open_format(file, options=pa.ipc.IpcReadOptions(use_threads=False, included_fields=included_fields))


def _iter_records(job: ReadJob) -> Iterator[Records]:
    with open_random_access(job.source) as file:
        mapping, ranges, row_count = _select_columns(job, file)
        names = _open_reader(file).schema.names
        reader = _open_reader(file, [n for n, name in enumerate(names) if mapping.requires_column(name)] or [0])
        is_stream = isinstance(reader, pa.RecordBatchReader)
        start = 0
        for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
            _validate_offsets(batch)
            for offset in range(0, len(batch), job.limits.batch_rows):
                table = add_range_columns(ranges, mapping, batch.slice(offset, job.limits.batch_rows), start)
                yield make_records(job, mapping, table, start, False, (job.source.size or 0) * len(table) // row_count)
                start += len(table)


def _validate_offsets(batch: pa.RecordBatch) -> None:
    """The reader trusts the file's offsets and dictionary indices. Invalid UTF-8 is left to --on-error."""
    batch.validate()
    for column in batch.columns:
        try:
            column.validate(full=True)
        except (pa.ArrowInvalid, pa.ArrowIndexError) as error:
            if "UTF8" not in str(error):
                raise


def _list_messages(job: ReadJob, file: Any) -> list[_Message]:
    """Parse the sizes of the messages from their metadata, since pyarrow gives them only by decoding the bodies."""
    magic = file.read_at(len(_FILE_MAGIC), 0)
    if magic.startswith(_FEATHER_V1_MAGIC):
        raise InputError(f"{job.source.name} is Feather version 1, which is not read. Write it again as version 2.")
    try:
        if magic == _FILE_MAGIC:
            return [message for offset in _read_block_offsets(file) if (message := _read_message(file, offset))]
        messages, offset = [], 0
        while offset < file.size() and (message := _read_message(file, offset)):
            messages.append(message)
            offset = message.stop
    except (struct.error, ValueError):
        raise OSError("its Arrow IPC metadata is damaged or cut short") from None
    # The end-of-stream marker takes 8 bytes. pyarrow would ignore anything after it.
    if file.size() - offset > 8:
        raise OSError(f"{file.size() - offset - 8:,} bytes follow the end of its stream")
    return messages


def _read_block_offsets(file: Any) -> list[int]:
    length_offset = max(file.size() - len(_FILE_MAGIC) - 4, 0)
    (length,) = struct.unpack("<i", file.read_at(4, length_offset))
    footer = _read_flatbuffer(file, length_offset - length, length)
    return [block[0] for field in (_DICTIONARY_BLOCKS, _BATCH_BLOCKS) for block in footer.read_structs(field, "<qqq")]


def _read_message(file: Any, offset: int) -> _Message | None:
    """Return None at the end-of-stream marker."""
    length = _CONTINUATION
    for _ in range(2):
        if length == _CONTINUATION:
            (length,) = struct.unpack("<i", _read_range(file, offset, 4))
            offset += 4
    if not length:
        return None
    message = _read_flatbuffer(file, offset, length)
    body_start, body_bytes = offset + length, message.read_integer(_BODY_LENGTH, "<q")
    if not 0 <= body_bytes <= file.size() - body_start:
        raise ValueError(f"body of {body_bytes} bytes at {body_start}")
    if (header_type := message.read_integer(_HEADER_TYPE, "<B")) == _SCHEMA_MESSAGE:
        return _Message(body_start + body_bytes, 0, 0, 0)
    batch = message.read_table(_HEADER)
    if header_type == _DICTIONARY_MESSAGE:
        batch = batch.read_table(_DICTIONARY_DATA)
    row_count = 0 if header_type == _DICTIONARY_MESSAGE else batch.read_integer(_ROW_COUNT, "<q")
    if not batch.find_field(_COMPRESSION):
        return _Message(body_start + body_bytes, row_count, body_bytes, 0)
    # A compressed buffer starts with its decoded size, or with -1 if it is stored as it is.
    decoded_bytes = sum(
        max(size, *struct.unpack("<q", _read_range(file, body_start + start, 8)))
        for start, size in batch.read_structs(_BUFFERS, "<qq")
        if size
    )
    return _Message(body_start + body_bytes, row_count, decoded_bytes, body_bytes)


def _read_range(file: Any, offset: int, size: int) -> bytes:
    if not (0 <= offset <= offset + size <= file.size() and size <= _MAX_METADATA_BYTES):
        raise ValueError(f"metadata of {size} bytes at {offset}")
    return file.read_at(size, offset)


def _read_flatbuffer(file: Any, offset: int, size: int) -> "_FlatbufferTable":
    data = _read_range(file, offset, size)
    return _FlatbufferTable(data, struct.unpack_from("<I", data)[0])


class _FlatbufferTable(NamedTuple):
    data: bytes
    offset: int

    def find_field(self, number: int) -> int:
        """Return the field's offset in `data`, or 0 if it is absent."""
        vtable = self.offset - self._unpack("<i", self.offset)
        slot = 4 + 2 * number
        relative_offset = self._unpack("<H", vtable + slot) if slot < self._unpack("<H", vtable) else 0
        return relative_offset and self.offset + relative_offset

    def read_integer(self, number: int, layout: str) -> int:
        return self._unpack(layout, offset) if (offset := self.find_field(number)) else 0

    def read_table(self, number: int) -> "_FlatbufferTable":
        return self._replace(offset=self.find_field(number) + self.read_integer(number, "<I"))

    def read_structs(self, number: int, layout: str) -> Iterator[tuple[int, ...]]:
        start = self.read_table(number).offset
        size = struct.calcsize(layout) * self._unpack("<I", start) if start else 0
        return struct.iter_unpack(layout, self.data[start + 4 : start + 4 + size])

    def _unpack(self, layout: str, offset: int) -> int:
        return struct.unpack_from(layout, self.data, offset)[0]
