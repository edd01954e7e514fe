"""Count matching documents, in total or by a kept column, or the occurrences of phrases.

A total is one integer. Anything else is a table of tab-separated columns under a header, or JSON Lines.
"""

import argparse
import itertools
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from streamidx.cli.flags import add_index_argument, add_options
from streamidx.cli.query_files import read_text_lines
from streamidx.cli.terminal import format_count, print_notice, show_progress
from streamidx.display import sanitize_text
from streamidx.errors import OptionError
from streamidx.options import Filtering, Running

if TYPE_CHECKING:
    import pyarrow as pa


def configure(parser: argparse.ArgumentParser) -> None:
    add_index_argument(parser)
    parser.add_argument("--by", metavar="COLUMN", help="count for each value of a kept column, the largest first")
    parser.add_argument(
        "--phrase", metavar="TEXT", nargs="+", action="extend", help="count each phrase's documents and occurrences"
    )
    parser.add_argument("--phrases", metavar="FILE", help="the same for one phrase a line; - for standard input")
    parser.add_argument("--matches", metavar="FILE", help="count the documents for one --match expression a line")
    parser.add_argument("--output", choices=("table", "jsonl"), default="table", help="how a table is printed")
    add_options(parser, Filtering, Running)


def run(arguments: argparse.Namespace) -> None:
    filtering, running = Filtering.from_keywords(vars(arguments)), Running.from_keywords(vars(arguments))
    has_phrases = arguments.phrase is not None or arguments.phrases is not None
    if has_phrases + (arguments.by is not None) + (arguments.matches is not None) > 1:
        raise OptionError("Give only one of phrases, --by and --matches.")
    if has_phrases and filtering != Filtering():
        raise OptionError(
            "Phrases are counted in the whole index, without filters. To count the filtered documents that have one, "
            "use --match '\"the phrase\"'."
        )
    from streamidx import api
    from streamidx.search.counting import MATCH_SCHEMA, PHRASE_SCHEMA, Counter

    index = api.open(arguments.index)
    # Rows that are printed while a bar is drawn would garble it.
    with show_progress(running.quiet or sys.stdout.isatty()) as progress:
        counter = Counter(index.searcher, running, progress)
        if has_phrases:
            lines = () if arguments.phrases is None else read_text_lines(arguments.phrases, "--phrases")
            batches = counter.iter_phrase_counts(itertools.chain(arguments.phrase or (), lines))
            _print_table(PHRASE_SCHEMA.names, batches, arguments.output)
        elif arguments.matches is not None:
            batches = counter.iter_match_counts(read_text_lines(arguments.matches, "--matches"), filtering)
            _print_table(MATCH_SCHEMA.names, batches, arguments.output)
        elif arguments.by is not None:
            table = counter.count_facets(arguments.by, filtering)
            _print_table(table.schema.names, table.to_batches(), arguments.output)
        else:
            print(counter.count_matches(filtering))


def _print_table(names: list[str], batches: Iterable["pa.RecordBatch"], output: str) -> None:
    from streamidx.cli.hit_formats import format_json_line
    from streamidx.docstore.python_values import to_exact_values

    header, uncounted = ["\t".join(names) + "\n"], 0
    for batch in batches:
        rows = zip(*map(to_exact_values, batch.columns), strict=True)
        if output == "jsonl":
            sys.stdout.writelines(format_json_line(dict(zip(names, row, strict=True))) for row in rows)
        else:
            # The header waits for the first batch, so that an error leaves no output.
            sys.stdout.writelines([*header, *("\t".join(map(_format_cell, row)) + "\n" for row in rows)])
            header = []
        uncounted += batch["documents"].null_count
    sys.stdout.writelines(header if output == "table" else ())
    if uncounted:
        print_notice(f"No count for {format_count(uncounted, 'phrase')} of only stop words or punctuation.")


def _format_cell(value: object) -> str:
    return "" if value is None else sanitize_text(str(value).replace("\t", " ").replace("\n", " "))
