"""Write the matrix as .npz, .mtx or .parquet, with the vocabulary and the ids beside it."""

import argparse

from streamidx.cli.flags import add_index_argument, add_options
from streamidx.cli.operations import call_function, is_quiet
from streamidx.cli.terminal import format_count, print_notice
from streamidx.options import Running


def configure(parser: argparse.ArgumentParser) -> None:
    add_index_argument(parser)
    parser.add_argument("file", metavar="FILE", help="its name gives the format: .npz, .mtx or .parquet")
    parser.add_argument("--overwrite", action="store_true", help="replace the file and the two beside it")
    add_options(parser, Running)


def run(arguments: argparse.Namespace) -> None:
    from streamidx import api

    index = api.open(arguments.index)
    (matrix, terms, ids), seconds = call_function(api.export, arguments, index, arguments.file)
    if not is_quiet(arguments):
        print_notice(
            f"Exported {format_count(len(index), 'row')} and {format_count(index.shape[1], 'column')} to {matrix} in "
            f"{seconds:.1f} s. The terms are in {terms}, and the ids in {ids}."
        )
