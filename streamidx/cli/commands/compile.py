"""Compile every kernel now, so that no later command waits for the compiler.

Other commands compile the kernels that they need on first use. This one suits a container image.
"""

import argparse

from streamidx.cli.flags import add_running_options
from streamidx.cli.terminal import print_notice, show_progress
from streamidx.options import Running


def configure(parser: argparse.ArgumentParser) -> None:
    add_running_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from streamidx.precompile import compile_kernels

    running = Running.from_keywords(vars(arguments))
    with show_progress(running.quiet) as progress:
        directory = compile_kernels(running, progress)
    if not running.quiet:
        print_notice(f"All kernels are compiled, in {directory}.")
