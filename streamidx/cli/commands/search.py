"""Find the documents that best match a query.

With filters and no query, it lists the documents that pass. With neither, it shows a prompt on a terminal,
and otherwise answers each line of standard input as it arrives.
"""

import argparse

from streamidx.cli.flags import add_index_argument, add_options
from streamidx.errors import OptionError
from streamidx.options import Filtering, Ranking

# Evaluation measures look this deep.
_TREC_K = 1000


def configure(parser: argparse.ArgumentParser) -> None:
    add_index_argument(parser)
    parser.add_argument("query", metavar="QUERY", nargs="*", help="plain text, with no syntax")
    parser.add_argument("--queries", metavar="FILE", help="one query a line, or id, tab, query; - for standard input")
    parser.add_argument("--like", metavar="ID", help="take a document of the index as the query")
    parser.add_argument("-k", metavar="10", help=f"hits for each query ({_TREC_K} with --output trec)")
    parser.add_argument("--offset", metavar="N", default=0, help="skip the first N hits")
    parser.add_argument("--explain", action="store_true", help="show each term's share of the score")
    parser.add_argument("--output", choices=("table", "jsonl", "trec"), default="table", help="how hits are printed")
    parser.add_argument("--workers", metavar="N", help="threads for --queries (default: the cores that it may use)")
    add_options(parser, Ranking, Filtering)


def run(arguments: argparse.Namespace) -> None:
    keywords = vars(arguments)
    if bool(arguments.query) + (arguments.queries is not None) + (arguments.like is not None) > 1:
        raise OptionError("Give only one of a query, --queries and --like.")
    if arguments.explain and arguments.output == "trec":
        raise OptionError("--output trec has no field for --explain. Use --output jsonl.")
    from streamidx.cli.search_session import SearchSession, open_searcher

    searcher = open_searcher(arguments.index)
    k = arguments.k if arguments.k is not None else _TREC_K if arguments.output == "trec" else 10
    options = Ranking.select_keywords(keywords) | Filtering.select_keywords(keywords)
    request = searcher.prepare_request(k, options.pop("scoring", None), options, arguments.offset)
    session = SearchSession(searcher, request, arguments.output, arguments.explain)
    if arguments.query:
        session.search_text(" ".join(arguments.query))
    elif arguments.like is not None:
        session.search_like(arguments.like)
    elif arguments.queries is not None:
        session.search_file(arguments.queries, arguments.workers)
    elif "match" in keywords:
        session.search_filters()
    elif Filtering.select_keywords(keywords):
        session.search_pipe_or_filters()
    else:
        session.search_standard_input()
