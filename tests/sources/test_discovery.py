import bz2
import gzip
import io
import lzma
import os
import threading
import zipfile

import pyarrow as pa
import pytest

import streamidx
from streamidx.errors import InputError, OptionError
from streamidx.options import Reading
from streamidx.sources import discover_sources, is_missing
from tests.sources.reading import make_limits, read

COMPRESSORS = {
    "GZ": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
LAKEHOUSE_MARKERS = {
    "Delta Lake": "_delta_log/00000000000000000000.json",
    "Iceberg": "metadata/00001-5f2c.metadata.json",
    "Hudi": ".hoodie/hoodie.properties",
}


def make_zip(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def test_a_directory_of_documents_gives_a_row_a_file(write, tmp_path, caplog):
    for name in ("b.txt", "a/_z.md", "README.md", ".git/x.txt", "logo.png", "old/streamidx.lock", "old/a.txt"):
        write(name, f"\ufeffin\n{name}")
    write("empty.txt", "")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    result = read(tmp_path)
    assert result.ids == ["README.md", "a/_z.md", "b.txt", "empty.txt"]
    assert result.texts[2:] == ["in\nb.txt", ""]
    assert "logo.png" in caplog.text
    assert ".git" not in caplog.text


def test_one_text_file_gives_a_row_a_line(write):
    assert read(write("a.txt", 'red, "fox\r\n\n owl\n')).texts == ['red, "fox', "", " owl"]


def test_a_glob_means_the_same_whether_or_not_the_shell_expands_it(write, tmp_path):
    paths = [write("a.txt", "red\nfox"), write("b.txt", "owl")]
    assert discover_sources(paths, Reading(), None) == discover_sources(tmp_path / "*.txt", Reading(), None)


def test_a_hive_layout_gives_partition_columns(write, tmp_path, caplog):
    for directory in ("year=2024/place=a%20b", "year=2023/place=__HIVE_DEFAULT_PARTITION__", "_temporary/0"):
        write(f"{directory}/part-0.snappy.parquet", {"review": [directory[:9]]})
        write(f"{directory}/.part-0.snappy.parquet.crc", "x")
    write("_SUCCESS", "")
    result = read(tmp_path, keep=["year", "place"])
    assert result.texts == ["year=2023", "year=2024"]
    assert (result.field("year"), result.field("place")) == ([2023, 2024], [None, "a b"])
    assert read(tmp_path, text_column="year").texts == ["2023", "2024"]
    assert "_SUCCESS" not in caplog.text


def test_the_index_is_never_its_own_source(write, tmp_path):
    write("a.csv", "text\nowl\n")
    write("index/skipped.csv", "text\nfox\n")
    for given in (tmp_path, tmp_path / "**" / "*.csv", tmp_path / "**"):
        assert [source.name for source in discover_sources(given, Reading(), tmp_path / "index")] == [
            str(tmp_path / "a.csv")
        ]


def test_a_directory_of_tables_and_documents_needs_a_format(write, tmp_path):
    write("a.csv", "text\nowl\n")
    write("README.md", "about")
    assert read(tmp_path).texts == ["owl"]
    write("b.md", "fox")
    with pytest.raises(InputError, match="format='csv' or format='files'"):
        read(tmp_path)
    assert read(tmp_path, format="csv").texts == ["owl"]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_are_read_whole_or_refused(write, suffix):
    data = COMPRESSORS[suffix](b"text\nfox\n") + COMPRESSORS[suffix](b"owl\n" * 1000)
    assert read(write(f"a.CSV.{suffix}", data), make_limits(batch_bytes=500)).texts == ["fox"] + ["owl"] * 1000
    with pytest.raises(InputError, match="cannot be read"):
        read(write(f"b.csv.{suffix}", data[:-6]))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_read_when_named(write, encoding):
    path = write("a.csv", "id;text\r\n1;café €\r\n".encode(encoding))
    assert read(path, encoding=encoding).texts == ["café €"]


def test_a_byte_outside_the_named_encoding_is_a_bad_row(write):
    path = write("a.txt", b"caf\xe9\n\x81\n")
    assert read(path, encoding="cp1252", on_error="skip").skipped_lines == [2]
    with pytest.raises(OptionError, match="encoding="):
        read(path, encoding="klingon")


def test_a_named_pipe_is_read_once(tmp_path):
    os.mkfifo(path := tmp_path / "pipe.csv")
    assert discover_sources(path, Reading(), None)[0].stat_signature is None
    threading.Thread(target=path.write_text, args=["text\n" + "owl\n" * 50_000], daemon=True).start()
    assert read(path, make_limits(batch_bytes=30_000)).texts == ["owl"] * 50_000


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.txt"])
def test_an_empty_file_has_no_rows(write, name):
    assert read(write(name, "")).texts == []


def test_what_is_no_source_says_so(write, tmp_path):
    with pytest.raises(InputError, match="No file or directory"):
        read(tmp_path / "missing.csv")
    with pytest.raises(InputError, match=r"streamidx\.texts"):
        read(["red fox", "barn owl"])
    with pytest.raises(InputError, match="format="):
        read(write("a.dat", "x"))
    with pytest.raises(OptionError, match="not a source"):
        read(3)


@pytest.mark.parametrize("column", ["review", "content"])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_a_partition_is_never_the_default_text(write, tmp_path, name, column):
    content = {"a.csv": f"{column}\nowl\n", "a.jsonl": f'{{"{column}": "owl"}}', "a.parquet": {column: ["owl"]}}
    write(f"content=news/title=x/id=1/{name}", content[name])
    result = read(tmp_path)
    assert (result.texts, result.ids) == (["owl"], ["1"])


@pytest.mark.parametrize(
    "options", [{"delimiter": "tab"}, {"text_column": "text"}, {"skip_rows": 0}, {"column_names": "id,text"}]
)
def test_options_for_tables_are_not_ignored_on_a_text_file(write, tmp_path, options):
    path = write("a.txt", "id\ttext\n1\towl\n")
    for given in (path, tmp_path):
        with pytest.raises(OptionError, match="format='tsv'"):
            read(given, **options)
    assert read(path, format="tsv", **options).texts == ["owl"]
    assert len(read([path, write("b.tsv", "id\ttext\n2\tfox\n")], **options).texts) == 2
    assert discover_sources(path, Reading(**options), may_be_empty=True)[0].format == "lines"


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_data_under_a_plain_name_is_named_as_the_cause(write, suffix):
    with pytest.raises(InputError, match=rf"compressed.*add \.{suffix.lower()}"):
        read(write("a.csv", COMPRESSORS[suffix](b"text\nowl\n")))


def test_a_file_marked_as_utf8_is_not_garbled_by_another_encoding(write):
    with pytest.raises(InputError, match="encoding='utf-8'"):
        read(write("a.csv", "\ufeffid,text\n1,café\n"), encoding="cp1252")


@pytest.mark.parametrize("pattern", ["", "**/*.txt", "**", "**/**/*", "**/*"])
def test_symlink_loops_give_each_file_once(write, tmp_path, pattern):
    write("in/a.txt", "owl")
    write("in/sub/b.txt", "fox")
    write("outside.txt", "elk")
    links = {"sub/up": "..", "sub/up2": "..", "sub/top": "../..", "alias": "sub", "sub/self": ".", "knot": "knot"}
    for name, target in links.items():
        (tmp_path / "in" / name).symlink_to(target)
    sources = discover_sources(tmp_path / "in" / pattern, Reading())
    assert [source.name for source in sources] == [f"{tmp_path}/in/a.txt", f"{tmp_path}/in/sub/b.txt"]


@pytest.mark.parametrize("pattern", ["", "*.txt"])
def test_a_symlink_whose_target_cannot_be_examined_is_ignored_unless_selected(write, tmp_path, pattern):
    write("in/a.txt", "owl")
    (tmp_path / "in" / ".hidden").symlink_to("x" * 300)  # Even root cannot stat a name that long.
    assert read(tmp_path / "in" / pattern).texts == ["owl"]
    (tmp_path / "in" / "b.txt").symlink_to(write("b.txt", "fox"))
    assert read(tmp_path / "in" / pattern).texts == ["owl", "fox"]


def test_a_symlink_to_another_directory_is_followed(write, tmp_path):
    write("in/a.txt", "owl")
    (tmp_path / "in" / "link").symlink_to(write("other/b.txt", "fox").parent)
    assert read(tmp_path / "in" / "**" / "*.txt").texts == ["owl", "fox"]


@pytest.mark.parametrize("table_format", LAKEHOUSE_MARKERS)
def test_a_lakehouse_table_is_refused_by_name(write, tmp_path, table_format):
    write(f"table/{LAKEHOUSE_MARKERS[table_format]}", "{}")
    paths = [write(f"table/data/day={day}/part.parquet", {"text": ["owl"]}) for day in (1, 2)]
    for inputs in (tmp_path, tmp_path / "table", paths[0].parent, tmp_path / "**" / "*.parquet", paths):
        with pytest.raises(InputError, match=f"table is .*{table_format} table"):
            read(inputs)
    assert read(paths[0]).texts == ["owl"]


@pytest.mark.parametrize("suffix", [*COMPRESSORS, "zip"])
def test_a_file_beside_its_own_compressed_copy_is_refused(write, tmp_path, suffix):
    compress = COMPRESSORS.get(suffix, lambda data: make_zip({"a.csv": data}))
    write("a.csv", "text\nowl\n")
    write(f"a.csv.{suffix}", compress(b"text\nowl\n"))
    with pytest.raises(InputError, match=rf"a\.csv and .*a\.csv\.{suffix}"):
        read(tmp_path)
    write(f"a.csv.{suffix}", compress(b"text\nfox\n"))
    assert read(tmp_path).texts == ["owl", "fox"]


def test_a_zip_archive_reads_like_a_directory(write, tmp_path):
    parquet = write("b.parquet", {"text": ["fox"]}).read_bytes()
    tables = {"a.csv": "text\nowl\n", "in/": "", "in/b.parquet": parquet, "__MACOSX/._a.csv": "x", "README": "about"}
    assert read(write("tables.zip", make_zip(tables))).texts == ["owl", "fox"]
    assert read(write("notes.ZIP", make_zip({"b/x.md": "fox", "a.txt": "owl"}))).ids == ["a.txt", "b/x.md"]
    assert read(write("lines.txt.zip", make_zip({"lines.txt": "owl\nfox\n"}))).texts == ["owl", "fox"]
    assert read(tmp_path / "tab*.zip").texts == ["owl", "fox"]
    locations = ("tables.zip/a.csv", "tables.zip/c.csv", "missing.zip/a.csv")
    assert [is_missing(f"{tmp_path}/{location}", anonymous=False) for location in locations] == [False, True, True]


def test_a_backup_archive_beside_data_is_reported_and_not_read(write, tmp_path, caplog):
    write("a.csv", "text\nowl\n")
    write("backup.zip", make_zip({"old.csv": "text\nfox\n"}))
    assert read(tmp_path).texts == ["owl"] and "backup.zip" in caplog.text


def test_a_damaged_zip_archive_is_refused(write):
    data = make_zip({"a.csv": "text\n" + "".join(f"owl {number}\n" for number in range(500))})
    for damaged in (data[:-30], data[:200] + bytes(20) + data[220:]):
        with pytest.raises(InputError, match="cannot be read"):
            read(write("a.csv.zip", damaged))


def test_append_reads_only_the_new_members_of_an_archive(write, tmp_path):
    streamidx.build(write("in.zip", make_zip({"a.md": "owl", "b.md": "fox"})), tmp_path / "index")
    path = write("in.zip", make_zip({"a.md": "owl", "b.md": "fox", "c.md": "elk"}))
    assert streamidx.append(tmp_path / "index", path).added == 1


def test_an_html_file_is_one_document(write, tmp_path):
    for name in ("a.html", "b.HTM", "c.md", "c.html"):
        write(name, "owl\nfox")
    assert read(tmp_path).ids == ["a.html", "b.HTM", "c.md"]
    assert len(read(tmp_path / "a.html").texts) == 1


@pytest.mark.parametrize("name", ["docs.trec", "dump.xml.gz"])
def test_a_format_that_is_not_read_is_named(write, tmp_path, name):
    for inputs in (write(name, "<DOC></DOC>"), tmp_path):
        with pytest.raises(InputError, match="format that is not read") as raised:
            read(inputs)
        assert "format=" not in str(raised.value)
