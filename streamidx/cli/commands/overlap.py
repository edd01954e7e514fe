"""Measure how much of each row of a test set occurs in the index, by exact word n-grams."""

import argparse

from streamidx.cli.flags import add_index_argument, add_options, add_running_options
from streamidx.cli.operations import call_function, format_read_summary, is_quiet
from streamidx.cli.terminal import format_count, print_notice
from streamidx.options import Overlap, Reading


def configure(parser: argparse.ArgumentParser) -> None:
    add_index_argument(parser)
    parser.add_argument("--against", metavar="SOURCE", nargs="+", action="extend", required=True, help="the test set")
    parser.add_argument("-o", "--output", metavar="FILE", help="each test row's coverage, as .parquet or .jsonl")
    parser.add_argument("--documents", metavar="FILE", help="every document that shares an n-gram with the test set")
    parser.add_argument("--overwrite", action="store_true", help="replace those files")
    add_options(parser, Overlap, Reading)
    add_running_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from streamidx.api import measure_overlap

    report, seconds = call_function(
        measure_overlap, arguments, arguments.index, arguments.output, arguments.against, arguments.documents
    )
    if is_quiet(arguments):
        if report.reading.skipped:
            print_notice(f"{format_count(report.reading.skipped, 'bad row')} skipped.")
        return
    print_notice(
        f"Checked {format_count(report.rows, 'row')} in {seconds:.1f} s: "
        f"{report.overlapping:,} overlap the index, {report.at_least_50:,} by 50% or more and {report.at_least_80:,} "
        f"by 80% or more.{format_read_summary(report.reading)}"
    )
    if report.documents is not None:
        print_notice(f"{arguments.documents} lists {format_count(report.documents, 'document')} of the index.")
