"""Index some sources. Run again, it resumes."""

import argparse

from streamidx.cli.flags import add_options, add_output_index, add_running_options, add_source_arguments
from streamidx.cli.operations import run_operation
from streamidx.options import Analysis, Reading, Weighting


def configure(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    add_output_index(parser)
    add_options(parser, Reading, Analysis, Weighting)
    add_running_options(parser)


def run(arguments: argparse.Namespace) -> None:
    keywords = vars(arguments)
    options = Reading.from_keywords(keywords), Analysis.from_keywords(keywords), Weighting.from_keywords(keywords)
    from streamidx.indexer.build import build

    run_operation(
        arguments,
        lambda running, progress: build(
            arguments.sources, arguments.output, *options, running, arguments.overwrite, progress
        ),
        lambda report: "Built",
    )
