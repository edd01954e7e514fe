"""Write each document's nearest neighbors, near-duplicates, or matches for another table, to Parquet.

With --min-score and no -k, it writes every pair that reaches that cosine, each once.
"""

import argparse

from streamidx.cli.flags import add_index_argument, add_options, add_running_options
from streamidx.cli.operations import call_function, format_read_summary, is_quiet
from streamidx.cli.terminal import format_count, print_notice
from streamidx.options import Reading, Similarity


def configure(parser: argparse.ArgumentParser) -> None:
    add_index_argument(parser)
    parser.add_argument("-o", "--output", metavar="FILE.parquet", required=True, help="file for the pairs or groups")
    parser.add_argument("--overwrite", action="store_true", help="replace that file")
    parser.add_argument(
        "--against", metavar="SOURCE", nargs="+", action="extend", help="match these rows to the index's documents"
    )
    add_options(parser, Similarity, Reading)
    add_running_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from streamidx.api import neighbors

    report, seconds = call_function(neighbors, arguments, arguments.index, arguments.output, against=arguments.against)
    documents, destination = format_count(report.documents, "document"), f"{arguments.output} in {seconds:.1f} s"
    if is_quiet(arguments):
        if report.skipped:
            print_notice(f"{format_count(report.skipped, 'bad row')} skipped.")
    elif getattr(arguments, "groups", False):
        print_notice(
            f"Wrote {documents} to {destination}: {report.grouped:,} are in "
            f"{format_count(report.groups, 'group')} of two or more."
        )
    else:
        print_notice(
            f"Wrote {format_count(report.pairs, 'pair')} for {documents} to {destination}."
            + format_read_summary(report.reading)
        )
