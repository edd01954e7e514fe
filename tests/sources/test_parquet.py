import datetime
import random
import uuid

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streamidx.errors import InputError, LimitError
from streamidx.options import MB, Reading
from streamidx.sources import discover_sources, iter_splits
from streamidx.sources.parquet import assembly
from streamidx.sources.parquet import reader as parquet_reader
from tests.sources.reading import make_limits, read

WORDS = ["red fox", None, "owl"]
TEXT_COLUMNS = [
    *(pa.array(WORDS, kind) for kind in (pa.string(), pa.large_string(), pa.string_view())),
    *(pa.array(WORDS, kind) for kind in (pa.binary(), pa.large_binary(), pa.binary_view())),
    pa.array(WORDS).dictionary_encode(),
    pa.array([["red", None, "fox"], None, ["owl"]]),
    pa.array([["red", "fox"], [], ["owl"]], pa.large_list(pa.string_view())),
    pa.array([[["red"], [], ["fox"]], None, [["owl"]]]),
]


@pytest.mark.parametrize("column", TEXT_COLUMNS, ids=lambda column: str(column.type))
def test_every_kind_of_text_column_reads_alike(write, column):
    table = pa.table({"n": [1, 2, 3], "review": column})
    for source in (table, write("a.parquet", table)):
        assert read(source, make_limits(batch_rows=2)).texts == ["red fox", "", "owl"]


def test_dotted_names_reach_nested_fields(write):
    rows = [{"meta": {"n": 1, "key": "a"}, "turns": [{"who": "x", "said": "hi"}, {"who": "y", "said": "ho"}]}]
    path = write("a.parquet", pa.Table.from_pylist([*rows, {"meta": {"key": "b"}}]))
    result = read(path, text_column="turns.said", id_column="Meta.Key", keep="meta.n")
    assert (result.texts, result.ids, result.field("meta.n")) == (["hi ho", ""], ["a", "b"], [1, None])
    with pytest.raises(InputError, match="'meta' holds struct"):
        read(path, text_column="meta")


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (pa.array([7], pa.uint8()), "7"),
        (pa.array([12345678901234.0]), "12345678901234"),
        (pa.array([datetime.date(2024, 2, 1)]), "2024-02-01"),
        (pa.array([uuid.UUID(int=255).bytes], pa.uuid()), str(uuid.UUID(int=255))),
    ],
)
def test_ids_of_any_type_become_strings(write, ids, expected):
    assert read(write("a.parquet", {"_id": ids, "text": ["owl"]})).ids == [expected]


def test_bad_rows_are_named(write):
    path = write("a.parquet", {"id": [1, None, 3], "text": pa.array([b"a", b"b", b"\xff"]).view(pa.string())})
    with pytest.raises(InputError, match=r"a\.parquet, row 2: the id"):
        read(path)
    result = read(path, on_error="skip")
    assert (result.texts, result.skipped_lines) == (["a"], [2, 3])


def test_files_may_differ_in_order_and_type_of_columns(write):
    first = write("a.parquet", {"id": [1], "title": ["Red"], "text": ["fox"], "k": pa.array(["x"]).dictionary_encode()})
    second = write("b.parquet", {"K": [2], "Body": pa.array(["owl"], pa.large_string()), "ID": ["b"]})
    result = read([first, second], keep="k")
    assert (result.ids, result.texts, result.field("k")) == (["1", "b"], ["Red fox", "owl"], ["x", 2])
    assert result.batches[0].fields["k"].type == pa.string()


def test_a_default_that_would_index_something_else_in_another_file_is_an_error(write):
    paths = [write("a.parquet", {"text": ["fox"], "author": ["ann"]}), write("b.csv", "author\nbob\n")]
    for done in ((), read(paths[0]).spans):
        with pytest.raises(InputError, match=r"b\.csv would be author.*text_column="):
            read(paths, done=done)


def test_a_misspelt_column_is_an_error(write):
    with pytest.raises(InputError, match="Did you mean text_column='review'"):
        read(write("a.parquet", {"review": ["owl"]}), text_column="reveiw")


def test_every_text_column_of_parquet_testing_reads_right(shared_data):
    checked = 0
    for path in sorted((shared_data / "parquet-testing").glob("*.parquet")):
        table = pq.ParquetFile(path).read()
        for field in table.schema:
            if field.type in (pa.string(), pa.binary(), pa.list_(pa.string())):
                values = [value if isinstance(value, list) else [value] for value in table[field.name].to_pylist()]
                decoded = [[v.decode(errors="replace") if isinstance(v, bytes) else v for v in row] for row in values]
                result = read(path, make_limits(batch_bytes=20_000), text_column=field.name, on_error="replace")
                assert result.texts == [" ".join(filter(None, row)) for row in decoded], (path.name, field.name)
                checked += 1
    assert checked > 50


@pytest.mark.parametrize("damage", [lambda data: data[:-20], lambda data: data[:4] + b"\xff" * 40 + data[44:]])
def test_a_damaged_file_is_a_clear_error(write, damage):
    data = write("a.parquet", {"text": [f"word {n}" for n in range(5000)]}).read_bytes()
    with pytest.raises(InputError, match=r"b\.parquet cannot be read"):
        read(write("b.parquet", damage(data)))


def make_random_text(size):
    return random.Random(size).randbytes(size // 2).hex()


@pytest.mark.parametrize(
    ("texts", "options"),
    [
        pytest.param(lambda: [make_random_text(50_000)] * 1000 + ["a"], {}, id="a dictionary that decodes large"),
        pytest.param(lambda: pa.array([make_random_text(50_000)] * 1000, pa.string_view()), {}, id="the same as views"),
        pytest.param(
            lambda: pa.array([make_random_text(50_000), None] * 1000, pa.large_string()), {}, id="the same with nulls"
        ),
        pytest.param(lambda: [[make_random_text(25_000)] * 2] * 1000, {}, id="the same in lists"),
        pytest.param(
            lambda: pa.DictionaryArray.from_arrays([0] * 1000, [make_random_text(50_000)]), {}, id="a dictionary type"
        ),
        pytest.param(
            lambda: ["tiny"] * 50_000 + [make_random_text(400_000)] * 100,
            {"use_dictionary": False, "write_batch_size": 1},
            id="rows that jump in size",
        ),
        pytest.param(
            lambda: [make_random_text(50_000)] * 1000,
            {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"},
            id="shared prefixes",
        ),
    ],
)
def test_reading_holds_no_more_than_the_split_declares(write, texts, options):
    path = write("a.parquet", {"text": texts()}, **options)
    limits, before, total = make_limits(batch_bytes=MB), pa.total_allocated_bytes(), 0
    for slice in iter_splits(discover_sources(path, Reading(), None), {}, Reading(), limits):
        for batch in slice.read():
            assert pa.total_allocated_bytes() - before <= slice.memory < 20 * MB
            total += batch.texts.nbytes
    assert total > 40_000_000


@pytest.mark.parametrize("text_type", [pa.string(), pa.large_string(), pa.binary()])
@pytest.mark.parametrize("use_dictionary", [False, True])
def test_a_batch_that_is_read_in_steps_keeps_its_values_and_nulls(write, monkeypatch, text_type, use_dictionary):
    monkeypatch.setattr(parquet_reader, "STEP_BYTES", 50)
    monkeypatch.setattr(assembly, "STEP_BYTES", 50)
    texts = [None if row % 7 == 0 else "owl " * (row % 11) for row in range(500)]
    columns = {"text": pa.array(texts, text_type), "tag": texts[::-1], "number": [row or None for row in range(500)]}
    path, reading = write("a.parquet", columns, use_dictionary=use_dictionary), Reading(keep=["tag", "number"])
    splits = iter_splits(discover_sources(path, reading, None), {}, reading, make_limits(batch_rows=300))
    batches = [batch for split in splits for batch in split.read()]
    assert [text for batch in batches for text in batch.texts.to_pylist()] == [text or "" for text in texts]
    for name in reading.keep:
        assert [value for batch in batches for value in batch.fields[name].to_pylist()] == columns[name]


def test_one_long_dictionary_entry_does_not_make_every_batch_small(write, monkeypatch):
    path = write("a.parquet", {"text": ["tiny"] * 50_000 + [make_random_text(900_000)]})
    reads = []
    monkeypatch.setattr(parquet_reader, "check_unchanged", reads.append)
    assert len(read(path, make_limits(batch_bytes=MB)).texts) == 50_001
    assert 0 < len(reads) < 5


def test_a_page_or_a_record_that_cannot_fit_names_the_flag(write):
    path = write("a.parquet", {"text": ["a", make_random_text(3 * MB)]})
    with pytest.raises(LimitError, match=r"a page of 3 MB.*memory='\d+MB'"):
        read(path, make_limits(batch_bytes=MB, split_memory=8 * MB))
    with pytest.raises(LimitError, match=r"a\.parquet, row 2: .*memory="):
        read(path, make_limits(record_bytes=MB))


@pytest.mark.parametrize("index", [range(1, 6), range(50, 0, -10)])
def test_a_named_range_index_is_a_column(write, index):
    frame = pd.DataFrame({"text": list("abcde")}, pd.RangeIndex(index, name="id"))
    table, renamed = pa.Table.from_pandas(frame), pa.Table.from_pandas(frame.rename_axis("key"))
    assert table.column_names == ["text"]
    for source in (table, write("a.parquet", table, row_group_size=3)):
        assert read(source, make_limits(batch_rows=2)).ids == list(map(str, index))
    result = read(write("b.parquet", renamed, row_group_size=2), id_column="key", keep="key")
    assert (result.ids, result.field("key")) == (list(map(str, index)), list(index))
    assert read(write("c.parquet", table.slice(1))).ids == []


def test_a_column_comes_before_a_range_index_of_its_name(tmp_path):
    pd.DataFrame({"ID": ["x", "y"], "text": ["owl", "fox"]}).rename_axis("id").to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet").ids == ["x", "y"]


@pytest.mark.parametrize("kind", [pa.string(), pa.dictionary(pa.int32(), pa.string())])
def test_codes_outside_their_dictionary_name_the_file(tmp_path, kind):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"text": pa.array(["owl", "fox", "elk"] * 2, kind)}), path, compression="none")
    content = bytearray(path.read_bytes())
    assert content[12] == 6  # the dictionary's three entries, as Thrift spells that
    content[12] = 0
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"a\.parquet cannot be read"):
        read(path, make_limits(batch_bytes=16))


def test_int96_timestamps_reach_the_year_9999(write):
    times = [datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 1), datetime.datetime(2024, 5, 6, 7, 8, 9, 10)]
    path = write("a.parquet", {"text": ["owl"] * 3, "until": times}, use_deprecated_int96_timestamps=True)
    assert read(path, keep="until").field("until") == times


def test_an_encrypted_column_is_refused_and_the_others_are_read(write):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class KmsClient(encryption.KmsClient):
        def wrap_key(self, key, master_key_id):
            return key.hex()

    configuration = encryption.EncryptionConfiguration("footer", column_keys={"key": ["text"]}, plaintext_footer=True)
    factory = encryption.CryptoFactory(lambda _: KmsClient())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), configuration)
    path = write("a.parquet", {"text": ["owl"], "note": ["fox"]}, encryption_properties=properties)
    with pytest.raises(InputError, match="'text' is encrypted"):
        read(path)
    assert read(path, text_column="note").texts == ["fox"]


def test_no_corrupt_integer_in_the_footer_aborts_the_process(write):
    data = write("a.parquet", {"text": ["owl", "fox"], "stars": [1, 2]}, store_schema=False).read_bytes()
    footer = range(len(data) - 8 - int.from_bytes(data[-8:-4], "little"), len(data) - 8)
    refusal_count = 0
    # 0x15 and 0x16 start the next field of a Thrift struct, if it is an integer.
    for offset in (offset for offset in footer if data[offset - 1] in (0x15, 0x16)):
        for value in (0, 1, 2, 12, 14, 0x7E):
            try:
                read(write("b.parquet", data[:offset] + bytes([value]) + data[offset + 1 :]), keep="stars")
            except InputError:
                refusal_count += 1
    assert refusal_count > 10
