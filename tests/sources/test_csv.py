import csv
import datetime
import io
import json

import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from streamidx.errors import InputError, LimitError, OptionError
from tests.sources.reading import make_limits, read

CLEAN = 'id,text\n007,red fox\n2,"owl, barn"\n3,NA\n'
AS_SAVED = {
    "clean": CLEAN,
    "byte order mark": "\ufeff" + CLEAN,
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "doubled returns": CLEAN.replace("\n", "\r\r\n"),
    "no last line end": CLEAN.strip(),
    "semicolons": "id;text\n007;red fox\n2;owl, barn\n3;NA\n",
    "tabs": "id\ttext\n007\tred fox\n2\towl, barn\n3\tNA\n",
    "bars": "id|text\n007|red fox\n2|owl, barn\n3|NA\n",
    "spaces after separators": 'id, text\n007, red fox\n2, "owl, barn"\n3, NA\n',
    "excel hint": "\ufeffsep=;\r\nid;text\n007;red fox\n2;owl, barn\n3;NA\n",
    "title": "Animals\n\n" + CLEAN,
    "padded title": "Animals,\nSeen in 2024,\n,\n" + CLEAN,
    "keys and values": "Exported by,Ann\nSource,Field notes\n\n" + CLEAN,
    "many comments": "# a note\n" * 12 + CLEAN,
    "group headings": 'Meta,,Data\nid,by,text\n007,a,red fox\n2,b,"owl, barn"\n3,c,NA\n',
    "title with a comma": "Animals, seen in May\n" + CLEAN,
    "title above semicolons": "Animals, seen in May\nid;text\n007;red fox\n2;owl, barn\n3;NA\n",
    "title of several lines": "Animals\nBy Ann\nExported,2024-05-01\n" + CLEAN,
    "short titles above bars": "Animals\nBy Ann\nid|text\n007|red fox\n2|owl, barn\n3|NA\n",
    "blank rows": '\n\nid,text\n\n007,red fox\n  \n2,"owl, barn"\n,\n,,,\n3,NA\n\n',
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator in rows only": 'id,text\n007,red fox,\n2,"owl, barn",\n3,NA,""\n',
    "other case": CLEAN.replace("id,text", " ID ,Text "),
    "all quoted": '"id","text"\n"007","red fox"\n"2","owl, barn"\n"3","NA"',
    "unnamed index": ',id,text\n0,007,red fox\n1,2,"owl, barn"\n2,3,NA\n',
    "only column of text": 'Report\nid,stars,review\n007,1,red fox\n2,4.5,"owl, barn"\n3,,NA\n',
}
cells = st.text(st.sampled_from("ab é,;\t|\"'\n\r\\\0") | st.characters(codec="utf-8"), max_size=8)
words = st.sampled_from(["text", "id", "body", "Content", "owl", "404"])
wordy_cells = words | st.builds(str.join, st.sampled_from([",", "; ", " | ", ", "]), st.tuples(words, words))
any_limits = st.builds(make_limits, batch_rows=st.integers(1, 9), batch_bytes=st.integers(1, 300))


def has_content(row):
    return any(cell.strip(" \t") for cell in row)


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(write, form):
    result = read(write("a.csv", AS_SAVED[form]))
    assert (result.ids, result.texts) == (["007", "2", "3"], ["red fox", "owl, barn", "NA"])


@settings(max_examples=150)
@given(
    rows=st.lists(st.tuples(cells, cells, cells), max_size=12),
    width=st.integers(1, 3),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    by_pandas=st.booleans(),
    limits=any_limits,
)
def test_any_written_table_reads_back(tmp_path_factory, rows, width, delimiter, quoting, by_pandas, limits):
    names, rows = ["text", "b", "c"][:width], [row[:width] for row in rows if has_content(row[:width])]
    path = tmp_path_factory.getbasetemp() / "table.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        if by_pandas:
            frame = pd.DataFrame(rows, columns=names, dtype=object)
            frame.to_csv(file, sep=delimiter, quoting=quoting, index=False, lineterminator="\r\n")
        else:
            csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([names, *rows])
    # One column shows no delimiter.
    result = read(path, limits, keep=names, delimiter=delimiter if width == 1 else None, multiline_cells=True)
    assert list(zip(*map(result.field, names), strict=True)) == rows


@settings(max_examples=400)
@given(
    rows=st.lists(st.tuples(wordy_cells, wordy_cells, wordy_cells), min_size=1, max_size=6),
    names=st.sampled_from([["review"], ["", "review"], ["kind", "review"], ["id", "kind", "review"]]),
    delimiter=st.sampled_from(",;\t|"),
    text_column=st.sampled_from([None, "review", "text"]),
)
def test_no_row_is_taken_for_the_header_whatever_its_cells_say(tmp_path_factory, rows, names, delimiter, text_column):
    rows = [row[: len(names)] for row in rows]
    # A word above a row that names both the id and the text is a title.
    assume(len(names) > 1 or not any("id" in cell and cell != "id" for (cell,) in rows))
    path = tmp_path_factory.getbasetemp() / "words.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter if len(names) > 1 else ",").writerows([names, *rows])
    try:
        result = read(path, text_column=text_column)
    except InputError:
        assert text_column != "review"
    else:
        (column,) = result.batches[0].columns.text
        assert result.texts == [row[names.index(column)] for row in rows]


@pytest.mark.parametrize(
    "texts",
    [
        ["body", "head", "leg"],
        ["Dune", "Emma", "Jaws", *["Up"] * 22, "Home | BBC", "404 | Oops", "500 | Oops"],
        ["Dune", "Home | BBC", "404 | Oops", "500 | Oops"],
        ["Great", "Fine", "Bad; slow", "Good; cheap", "Ok; dull"],
        ["a|text", "b|c"],
    ],
)
def test_cells_that_resemble_a_header_stay_rows(write, texts):
    frame = pd.DataFrame({"word": texts})
    assert read(write("a.csv", frame.to_csv())).texts == texts
    if " " in texts[-1]:
        assert read(write("b.csv", frame.to_csv(index=False))).texts == texts


@pytest.mark.parametrize("delimiter", ",;")
@pytest.mark.parametrize(
    "title", ["Report\n", "Report\nBy Ann\n\n", "Report,\nBy Ann,\n", "What our guests said\nMay\n"]
)
@pytest.mark.parametrize("name", ["text", "review"])
def test_a_title_is_skipped_in_a_table_without_ids(write, delimiter, title, name):
    content = f"{title}stars,{name}\n1,owl\n2,fox\n".replace(",", delimiter)
    assert read(write("a.csv", content)).texts == ["owl", "fox"]


@pytest.mark.parametrize(
    "content",
    [
        "Kommentar;Preis, EUR\nowl;1,50\nfox;2,50\n",
        "# Exported today, by Ann\nreview,stars\nowl,3\nfox,4\n",
        "Exported 2024-01-03, by Ann\nno,review,stars\n1,owl,3\n2,fox,4\n",
    ],
)
def test_a_comma_of_prose_above_the_data_is_no_delimiter(write, content):
    assert read(write("a.csv", content)).texts == ["owl", "fox"]


def test_a_mistaken_text_column_is_not_found_among_the_cells(write):
    with pytest.raises(InputError, match="no column 'text'"):
        read(write("a.csv", "msg_id,type,message\n1,image,look\n2,text,hello\n3,text,bye\n"), text_column="text")


@settings(max_examples=150)
@given(st.text('a,,"""\n\r ', max_size=90), any_limits)
def test_any_bytes_read_the_same_at_any_size_and_as_the_csv_module_does(tmp_path_factory, body, limits):
    path = tmp_path_factory.getbasetemp() / "noise.csv"
    path.write_bytes(b"text,b\n" + body.encode())
    whole, pieces = (read(path, *given, keep="b", on_error="skip", skip_rows=0) for given in ((), (limits,)))
    assert (whole.texts, whole.field("b"), whole.skipped) == (pieces.texts, pieces.field("b"), pieces.skipped)
    if not whole.skipped and '" ' not in body:
        rows = [row[:2] for row in csv.reader(io.StringIO(body, newline=""), strict=True) if len(row) > 1]
        assert [row for row in rows if has_content(row)] == [
            list(row) for row in zip(whole.texts, whole.field("b"), strict=True) if has_content(row)
        ]


def test_csv_spectrum_reads_right(shared_data):
    paths = sorted((shared_data / "csv-spectrum" / "csvs").iterdir())
    assert paths
    for path in paths:
        expected = json.loads((path.parents[1] / "json" / f"{path.stem}.json").read_bytes())
        for name in expected[0]:
            assert read(path, text_column=name).texts == [row[name] for row in expected]


def test_cells_that_end_in_a_line_break_read_right(shared_data):
    path = shared_data / "southpark" / "Season-10.csv"
    with path.open(newline="", encoding="utf-8") as file:
        expected = [row["Line"] for row in csv.DictReader(file)]
    assert read(path, make_limits(batch_bytes=5000), text_column="line").texts == expected


def test_a_quoted_empty_cell_is_a_row(write):
    assert read(write("a.csv", 'review\nred fox\n""\n\nowl\n')).texts == ["red fox", "", "owl"]


def test_a_cell_may_be_larger_than_a_batch(write):
    long = 'a "b"\r\n' * 300_000
    path = write("a.csv", 'id,text\n1,x\n2,"' + long.replace('"', '""') + '"\n3,y\n')
    assert read(path, make_limits(batch_bytes=1000)).texts == ["x", long, "y"]
    for on_error in ("stop", "skip"):
        with pytest.raises(LimitError, match=r"a\.csv, line 3: .*memory="):
            read(path, make_limits(batch_bytes=1000, record_bytes=200_000), on_error=on_error)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b'2,"oops', "quote opens here"),
        (b'2,"say "hi" now"', "quote opens here"),
        (b"2,one,two", "3 cells"),
        (b"2", "1 cell,"),
        (b",nameless", "id .* is missing"),
        (b"2,caf\xe9", "encoding=.*on_error='replace'"),
    ],
)
def test_a_bad_row_stops_the_run_or_is_skipped_alone(write, row, message):
    path = write("a.csv", b'id,text\n1,"two\r\nlines"\n\n' + row + b'\n3,owl\n4,"yak"\n')
    with pytest.raises(InputError, match=rf"a\.csv, line 5: .*{message}"):
        read(path)
    result = read(path, on_error="skip")
    assert (result.ids, result.skipped_lines) == (["1", "3", "4"], [5])
    assert result.batches[0].record_numbers.tolist() == [0, 2, 3]


@pytest.mark.parametrize("tail", ["", '4,"yak"\n'])
def test_a_quote_that_stays_open_past_the_record_limit_is_a_bad_row(write, tail):
    path = write("a.csv", 'id,text\n2,"oops\n' + "3,owl\n" * 50_000 + tail)
    result = read(path, make_limits(batch_bytes=20_000, record_bytes=50_000), on_error="skip")
    assert (len(result.texts), result.skipped_lines) == (50_000 + bool(tail), [2])


def test_undecodable_bytes_can_be_replaced(write):
    assert read(write("a.csv", b"text\ncaf\xe9\nowl\n"), on_error="replace").texts == ["caf\ufffd", "owl"]


def test_text_that_spills_into_unnamed_columns_is_not_cut_short(write):
    path = write("a.csv", "label,text,,\nham,owl,,\nspam,red, fox,\n")
    with pytest.raises(InputError, match=r"line 3: .*column_names="):
        read(path)
    assert read(path, skip_rows=1, column_names="l,a,b,c", text_column=["a", "b", "c"]).texts == ["owl", "red  fox"]


def test_a_tsv_quote_that_never_closes_is_text(write):
    path = write("a.tsv", 'id\ttext\n1\t"oops\n2\t"Hi," she said\n3\t"two\n""lines"""\n')
    assert read(path).texts == ['"oops', '"Hi," she said', 'two\n"lines"']


@pytest.mark.parametrize("ids", [["id\t", "1\t", "2\t", "3\t"], [""] * 4])
@pytest.mark.parametrize("on_error", ["stop", "skip"])
def test_quotes_that_may_join_tsv_rows_name_the_flag_for_each_reading(write, ids, on_error):
    texts = ['"Go.', "Far.", 'Now."']
    path = write("a.tsv", "".join(f"{id}{text}\n" for id, text in zip(ids, ["text", *texts], strict=True)))
    with pytest.raises(InputError, match=r"line 2: .*quotes=False.*multiline_cells=True"):
        read(path, on_error=on_error)
    assert read(path, quotes=False).texts == texts
    assert read(path, multiline_cells=True).texts == [f"Go.\n{ids[2]}Far.\n{ids[3]}Now."]


@pytest.mark.parametrize("header", ["id,text", '\ufeff"ID", "Text",'])
def test_a_repeated_header_is_ignored_and_counted(write, header):
    result = read(write("a.csv", f"id,text\n1,fox\n{header}\nid,texts\n{header}"), make_limits(batch_rows=1))
    assert (result.texts, result.counts.repeated_headers) == (["fox", "texts"], 2)


def test_a_value_that_equals_the_only_header_is_kept_and_reported(write, command, tmp_path):
    path = write("a.csv", "word\nfox\nword\nwords\n")
    assert read(path).texts == ["fox", "word", "words"]
    assert read(write("a.txt", "fox\ntext\n")).counts.possible_headers == 0
    _, _, stderr = command("build", path, "-o", tmp_path / "index")
    assert "1 row of a one-column file equal to its header" in stderr and "ignored" not in stderr


@pytest.mark.parametrize("content", ["text\nfox\n\nowl\n", "text,n\nfox,1\n,\nowl,2\n\n"])
def test_a_blank_row_is_counted_or_kept(write, content):
    path = write("a.csv", content)
    assert (read(path).texts, read(path).counts.blank_rows) == (["fox", "owl"], 1)
    result = read(path, keep_blank_rows=True)
    assert (result.texts, result.counts.blank_rows) == (["fox", "", "owl"], 0)


@pytest.mark.parametrize("content", ["text\nfox\n   \nowl\n", "text,n\nfox,1\n , \t\nowl,2\n"])
def test_a_row_of_spaces_is_blank(write, content):
    result = read(write("a.csv", content))
    assert (result.texts, result.counts.blank_rows) == (["fox", "owl"], 1)


def test_a_space_is_refused_as_the_escape_character(write):
    with pytest.raises(OptionError, match="other than a space"):
        read(write("a.csv", "text,n\nfox,1\n"), escape_char=" ")


@pytest.mark.parametrize("rows", ["Elm Road, 4a\nOak Lane, 9\n", "Elm Road,4a\nOak Lane,9\n", "Elm, north\nOak, 9\n"])
def test_the_first_value_of_one_column_is_not_taken_for_the_header(write, rows):
    path = write("a.csv", "street\n" + rows)
    with pytest.raises(InputError, match=r"line 2: .*2 cells.*delimiter=.*skip_rows="):
        read(path)
    assert read(path, delimiter="tab").texts == rows.splitlines()


@pytest.mark.parametrize("cell", [r'"a \"red\" fox"', r'"7\", boxed"'])
def test_a_backslash_before_a_quote_names_the_flag(write, cell):
    path = write("a.csv", f"id,text\n1,C:\\temp\n2,{cell}\n")
    with pytest.raises(InputError, match=r"line 3: .*escape_char="):
        read(path)
    assert read(path, escape_char="\\").texts == ["C:\\temp", json.loads(cell)]


@settings(max_examples=100)
@given(st.lists(st.tuples(cells, cells), max_size=8), st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_NONE]), any_limits)
def test_any_escaped_table_reads_back(tmp_path_factory, rows, quoting, limits):
    rows = [row for row in rows if any(row)]
    path = tmp_path_factory.getbasetemp() / "escaped.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, quoting=quoting, escapechar="\\", doublequote=False).writerows([["text", "b"], *rows])
    result = read(path, limits, keep="b", escape_char="\\")
    assert list(zip(result.texts, result.field("b"), strict=True)) == rows


@pytest.mark.parametrize(
    "content", ["n,text\n1,fox\n2,a\rb\n3,owl\n", "text,n\r\nfox,1\r\na\rb,2\r\nowl,3", "text\nfox\na\rb\nowl"]
)
def test_a_stray_carriage_return_is_named_and_its_row_skipped_whole(write, content):
    path = write("a.csv", content)
    with pytest.raises(InputError, match=r"line 3: a carriage return"):
        read(path)
    assert read(path, on_error="skip").texts == ["fox", "owl"]


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
def test_a_byte_order_mark_is_refused_under_another_encoding(write, name, encoding):
    path = write(name, "text\nowl\n".encode(encoding))
    for other in ("utf-8", "cp1252", "ascii"):
        with pytest.raises(InputError, match=f"Pass encoding='{encoding}'"):
            read(path, encoding=other, on_error="replace")
    assert read(path, encoding=encoding).texts[-1] == "owl"


def test_a_file_with_only_a_header_has_no_rows(write):
    assert read([write("a.csv", "n,review\n"), write("b.csv", "n,review\n1,owl\nNA,fox\n3,yak\n")]).texts[0] == "owl"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,red fox\n2,owl\n", "looks like data.*column_names="),
        ("author,review\nann,owl\n", "several columns of text.*'author', 'review'.*text_column="),
        ("text,text\na,b\n", "2 columns named 'text'"),
        ("Made by,Ann\nlabel,text\nham,owl\n", "skip_rows=0 or skip_rows=1"),
        (",type,message\n0,text,hello there\n1,image,look\n2,text,bye\n", "several columns.*'type', 'message'"),
        ("id,lang,type,message\n1,en,image,look\n2,id,text,halo\n3,en,text,bye\n", "several columns.*'lang'"),
        ("lang,type\nid,text\nen,image\n", "skip_rows=0 or skip_rows=1"),
        ("kind\nimage\ntext|image\nvideo|text\n", "skip_rows=0 or skip_rows=2"),
        ("Note\n" * 11 + "id;text\n1;owl\n", "skip_rows=0 or skip_rows=11"),
        ("id,text\n1,owl\n".encode("utf-16"), "encoding='utf-16'"),
    ],
)
def test_an_ambiguous_file_names_the_flag(write, content, message):
    with pytest.raises(InputError, match=message):
        read(write("a.csv", content))


def test_flags_determine_the_layout(write):
    path = write("a.csv", "junk\n\n1:red, fox\n2:owl\n")
    assert read(path, skip_rows=2, delimiter=":", column_names="id,text").texts == ["red, fox", "owl"]
    with pytest.raises(OptionError, match="delimiter="):
        read(path, delimiter="::")


def test_kept_cells_stay_strings_unless_a_date_format_names_them(write):
    path = write("a.csv", "text,n,At\na,007,24-02-2015 11:35\nb,1,\nc,2,30-02-2015 11:35\n")
    options = {"keep": ["n", "at"], "date_format": "AT=%d-%m-%Y %H:%M"}
    with pytest.raises(InputError, match=r"line 4: '30-02-2015 11:35'.*date_format="):
        read(path, **options)
    result = read(path, on_error="skip", **options)
    assert (result.field("n"), result.field("at")) == (["007", "1"], [datetime.datetime(2015, 2, 24, 11, 35), None])


@pytest.mark.parametrize("row", ["a7,blue owl\n", "Not Found"])
@pytest.mark.parametrize("options", [{}, {"text_column": "text"}])
def test_a_single_row_that_names_no_text_is_not_taken_for_a_header(write, row, options):
    table, lone = write("a.csv", "id,text\n1,red fox\n"), write("b.csv", row)
    for paths in ([table, lone], [lone, table], lone):
        with pytest.raises(InputError, match=r"b\.csv has (a single row|no column)"):
            read(paths, **options)
    assert read([write("c.csv", "id,text\n"), table], **options).texts == ["red fox"]


@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%m", "%Q", "%-m/%d/%Y", "%Y%"])
def test_a_date_format_that_fits_no_date_is_refused_before_any_cell(write, form):
    with pytest.raises(OptionError, match=r"date_format= must be .*strptime"):
        read(write("a.csv", "text,d\n"), keep="d", date_format=f"d={form}")


def test_commas_in_a_file_of_one_column_name_the_flag(write):
    path = write("a.csv", "text\nhello, world\nowl\n")
    with pytest.raises(InputError, match=r"line 2: .*delimiter= .* tab"):
        read(path)
    assert read(path, delimiter="tab").texts == ["hello, world", "owl"]
