"""Add the sources that are not indexed yet.

Reading options that are not given are the index's own.
"""

import argparse

from streamidx.cli.flags import add_index_argument, add_options, add_running_options, add_source_arguments
from streamidx.cli.operations import run_operation
from streamidx.cli.terminal import format_count, format_sample, print_notice
from streamidx.options import Reading


def configure(parser: argparse.ArgumentParser) -> None:
    add_index_argument(parser)
    add_source_arguments(parser)
    parser.add_argument("--replace", action="store_true", help="swap the rows of changed files and of repeated ids")
    parser.add_argument(
        "--sync",
        action="store_true",
        help="like --replace, and remove the rows of files that are gone from the directories",
    )
    add_options(parser, Reading)
    add_running_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from streamidx.indexer.append import append

    overrides = Reading.select_keywords(vars(arguments))
    report = run_operation(
        arguments,
        lambda running, progress: append(
            arguments.index, arguments.sources, overrides, running, arguments.replace, progress, arguments.sync
        ),
        lambda report: (
            f"Added {format_count(report.added, 'row')}"
            + (f" and removed {report.removed:,}" if report.removed else "")
        ),
    )
    if skipped_files := report.already_taken:
        print_notice(
            f"Skipped {format_count(len(skipped_files), 'file')} whose content is already indexed: "
            f"{format_sample(skipped_files)}."
        )
    if missing := report.missing_sources:
        outcome = "Their rows were removed" if arguments.sync else "Their rows stay until you pass --sync"
        print_notice(f"{format_count(len(missing), 'indexed file')} not found: {format_sample(missing)}. {outcome}.")
