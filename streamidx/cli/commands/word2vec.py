"""Train word vectors on the index's token sequences, and print the nearest words of a few frequent ones."""

import argparse

from streamidx.cli.flags import add_index_argument, add_options, add_running_options
from streamidx.cli.operations import call_function, is_quiet
from streamidx.cli.terminal import format_count, print_notice, sanitize_line
from streamidx.option_parsers import abbreviate
from streamidx.options import Word2Vec

# Frequency ranks of the examples. The most frequent words are function words, whose neighbors show little.
_EXAMPLE_RANKS = (100, 200, 300, 400, 500)
_NEIGHBOR_COUNT = 6


def configure(parser: argparse.ArgumentParser) -> None:
    add_index_argument(parser)
    parser.add_argument(
        "-o", "--output", metavar="FILE", required=True, help="the vectors: .bin is binary, .txt or .vec is text"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace that file")
    add_options(parser, Word2Vec)
    add_running_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from streamidx.api import train_word2vec

    result, seconds = call_function(train_word2vec, arguments, arguments.index, arguments.output)
    word_count, dimensions = result.vectors.shape
    scale = min(1, (word_count - 1) / _EXAMPLE_RANKS[-1])
    for row in sorted({int(rank * scale) for rank in _EXAMPLE_RANKS}):
        neighbors = result.find_nearest(word := result.get_term(row), _NEIGHBOR_COUNT)
        print(sanitize_line(f"{abbreviate(word)}: {', '.join(abbreviate(term) for term, _ in neighbors)}"))
    if not is_quiet(arguments):
        print_notice(
            f"Wrote {format_count(word_count, 'word')} in {format_count(dimensions, 'dimension')} to {result.path} "
            f"in {seconds:.1f} s."
        )
