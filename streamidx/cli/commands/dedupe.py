"""Remove near-duplicates: write the surviving documents, the list of what was dropped, or both.

A document is dropped if the Jaccard similarity of its word n-grams with an earlier one's reaches the threshold.
The index is not changed.
"""

import argparse

from streamidx.cli.flags import add_index_argument, add_options, add_running_options
from streamidx.cli.operations import call_function, is_quiet
from streamidx.cli.terminal import format_count, print_notice
from streamidx.options import Deduplication

_PREVIEW_CHARACTERS = 80


def configure(parser: argparse.ArgumentParser) -> None:
    add_index_argument(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="the surviving documents, as .parquet or .jsonl")
    parser.add_argument("--duplicates", metavar="FILE", help="each dropped document, its original and their similarity")
    parser.add_argument("--overwrite", action="store_true", help="replace those files")
    add_options(parser, Deduplication)
    add_running_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from streamidx.api import remove_duplicates
    from streamidx.display import to_single_line

    report, seconds = call_function(
        remove_duplicates, arguments, arguments.index, arguments.output, arguments.duplicates
    )
    if is_quiet(arguments):
        return
    heading = " The largest clusters:" if report.clusters else ""
    print_notice(
        f"Removed {report.removed:,} of {format_count(report.documents, 'document')} "
        f"({report.removed / max(report.documents, 1):.1%}) in {seconds:.1f} s.{heading}"
    )
    for cluster in report.clusters:
        preview = to_single_line(f"{cluster.id}  {cluster.text or ''}").strip()[:_PREVIEW_CHARACTERS]
        print_notice(f"{cluster.size:>{len(f'{report.clusters[0].size:,}') + 2},}  {preview}")
