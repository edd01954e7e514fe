"""Reduce the documents to a few dimensions with a streamed SVD, and print each component's top terms."""

import argparse

from streamidx.cli.flags import add_index_argument, add_options
from streamidx.cli.operations import call_function, is_quiet
from streamidx.cli.terminal import format_count, print_notice
from streamidx.display import sanitize_text
from streamidx.options import Decomposition, Running


def configure(parser: argparse.ArgumentParser) -> None:
    add_index_argument(parser)
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="directory for the vectors and components")
    parser.add_argument("--plot", metavar="FILE.png", help="draw the documents in the first two dimensions")
    parser.add_argument("--color", metavar="COLUMN", help="color the plot by this kept column")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier result and plot")
    add_options(parser, Decomposition, Running)


def run(arguments: argparse.Namespace) -> None:
    from streamidx.api import lsa

    result, seconds = call_function(
        lsa, arguments, arguments.index, arguments.output, plot=arguments.plot, color=arguments.color
    )
    print("component  variance  top terms")
    for number, (ratio, terms) in enumerate(zip(result.explained_variance_ratio, result.top_terms, strict=True)):
        print(sanitize_text(f"{number:>9}  {ratio:>8.2%}  {' '.join(', '.join(terms).split())}"))
    if not is_quiet(arguments):
        print_notice(
            f"Wrote {format_count(len(result.components), 'component')} of "
            f"{format_count(len(result.documents), 'document')} to "
            f"{result.path} in {seconds:.1f} s. "
            f"They explain {result.explained_variance_ratio.sum():.1%} of the variance."
        )
