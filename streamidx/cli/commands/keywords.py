"""Show a document's heaviest terms, write every document's to Parquet, or show what sets groups apart."""

import argparse
import itertools
from typing import Any

from streamidx.cli.flags import add_index_argument, add_options
from streamidx.cli.operations import call_function, is_quiet
from streamidx.cli.terminal import print_notice
from streamidx.errors import OptionError
from streamidx.options import Running

# In terminal cells: the longest label of a group that the others are padded to.
_MAX_LABEL_WIDTH = 30
# Terms held as Python strings at once.
_TERMS_PER_BATCH = 1 << 12


def configure(parser: argparse.ArgumentParser) -> None:
    add_index_argument(parser)
    parser.add_argument("id", metavar="ID", nargs="?", help="one document")
    parser.add_argument("--by", metavar="COLUMN", help="the terms that set each value of a kept column apart")
    parser.add_argument("-o", "--output", metavar="FILE.parquet", help="write every document's, or every group's")
    parser.add_argument("-k", metavar="10", default=10, help="terms for each document or group")
    parser.add_argument("--overwrite", action="store_true", help="replace that file")
    add_options(parser, Running)


def run(arguments: argparse.Namespace) -> None:
    if (arguments.id is None) == (arguments.by is None and arguments.output is None):
        raise OptionError("Give either a document's id, or --by COLUMN, or -o FILE.parquet for all the documents.")
    from streamidx import api
    from streamidx.display import to_single_line

    if arguments.id is not None:
        for term, weight in api.open(arguments.index).keywords(arguments.id, arguments.k):
            print(f"{weight:.4f}  {to_single_line(term)}")
        return
    result, seconds = call_function(
        api.keywords, arguments, arguments.index, arguments.output, k=arguments.k, by=arguments.by
    )
    if arguments.output is None:
        _print_groups(result)
    elif not is_quiet(arguments):
        print_notice(f"Wrote the keywords to {result} in {seconds:.1f} s.")


def _print_groups(table: Any) -> None:
    import numpy as np

    from streamidx.display import measure_width, to_single_line
    from streamidx.docstore.python_values import to_python_values

    firsts = np.flatnonzero(table["rank"].to_numpy() == 1)
    values = to_python_values(table["group"].take(firsts).combine_chunks())
    labels = [to_single_line("(none)" if value is None else str(value)) for value in values]
    width = min(max(map(measure_width, labels), default=0), _MAX_LABEL_WIDTH)
    batches = table.select(["term"]).to_batches(_TERMS_PER_BATCH)
    terms = itertools.chain.from_iterable(batch["term"].to_pylist() for batch in batches)
    for label, term_count in zip(labels, np.diff(firsts, append=len(table)).tolist(), strict=True):
        line = to_single_line(", ".join(itertools.islice(terms, term_count)))
        print(f"{label}{' ' * (width - measure_width(label))}  {line}")
