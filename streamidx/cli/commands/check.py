"""Verify every checksum and invariant, and name each damaged file."""

import argparse

from streamidx.cli import DAMAGE_FOUND
from streamidx.cli.flags import add_index_argument, add_options
from streamidx.cli.terminal import show_progress
from streamidx.display import sanitize_text
from streamidx.options import Running


def configure(parser: argparse.ArgumentParser) -> None:
    add_index_argument(parser)
    add_options(parser, Running)


def run(arguments: argparse.Namespace) -> int:
    from streamidx.inspection.checking import find_damage

    running = Running.from_keywords(vars(arguments))
    with show_progress(running.quiet) as progress:
        problems = find_damage(arguments.index, running, progress)
    if problems:
        print(
            sanitize_text("\n".join([*problems, "Restore it from a copy, or build the index again with --overwrite."]))
        )
    elif not running.quiet:
        print(sanitize_text(f"{arguments.index} is valid."))
    return DAMAGE_FOUND if problems else 0
