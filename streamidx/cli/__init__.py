"""The `streamidx` command: the only code that prints."""

import argparse
import contextlib
import gc
import importlib
import io
import os
import shutil
import signal
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import NoReturn

from streamidx import __version__
from streamidx.cli import terminal
from streamidx.errors import StreamidxError

COMMAND_GROUPS = {
    "build and update an index": ("build", "append", "delete", "merge", "reweigh", "upgrade"),
    "search": ("search", "count", "select", "terms", "serve"),
    "analyze a corpus": ("keywords", "neighbors", "dedupe", "overlap", "lsa", "embed", "word2vec"),
    "inspect and export": ("info", "check", "export"),
    "set up": ("compile",),
}
COMMANDS = tuple(name for names in COMMAND_GROUPS.values() for name in names)

DAMAGE_FOUND, FAILED = 1, 2


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """argparse repeats arguments as they were typed."""
        if message == "argument --match: expected one argument":
            message += ". To start an expression with a negation, write NOT word, or --match=-word"
        super().error(terminal.sanitize_line(message))


def make_parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(
        "streamidx",
        description="TF-IDF and exact search for corpora larger than memory.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"streamidx {__version__}")
    commands = parser.add_subparsers(
        metavar="COMMAND", required=True, help="one of those below; COMMAND --help describes it"
    )
    summaries = {}
    for name in COMMANDS:
        subparser = _configure_command(commands.add_parser(name), name)
        summaries[name] = (subparser.description or "").partition("\n")[0]
    parser.epilog = _format_command_groups(summaries)
    return parser


def _configure_command(parser: argparse.ArgumentParser, name: str) -> argparse.ArgumentParser:
    module = importlib.import_module(f"streamidx.cli.commands.{name}")
    parser.description, parser.allow_abbrev = module.__doc__, False
    parser.set_defaults(run=module.run)
    module.configure(parser)
    return parser


def _format_command_groups(summaries: Mapping[str, str]) -> str:
    """argparse has no groups of subcommands."""
    column, lines = max(map(len, summaries)) + 4, []
    width = max(shutil.get_terminal_size().columns - 2, 3 * column)
    for title, names in COMMAND_GROUPS.items():
        lines += ["", f"{title}:"]
        for name in names:
            lines += textwrap.wrap(
                summaries[name], width, initial_indent=f"  {name:<{column - 2}}", subsequent_indent=" " * column
            )
    return "\n".join(lines[1:])


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    if not argv or argv[0] not in COMMANDS:
        return make_parser().parse_args(argv)
    # A command's own parser is quicker to make, and lets flags stand between its positional arguments.
    return _configure_command(_ArgumentParser(f"streamidx {argv[0]}"), argv[0]).parse_intermixed_args(argv[1:])


def main(argv: Sequence[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As on standard error: the locale's encoding may lack a term's characters, and a path may not be UTF-8.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = parse_arguments(argv)
    try:
        with terminal.show_notices(quiet=getattr(arguments, "quiet", False)):
            status = arguments.run(arguments) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        return 0
    except KeyboardInterrupt as interrupt:
        advice = " Run the same command again to resume." if getattr(arguments, "resumes", False) else ""
        terminal.print_notice(f"Stopped.{advice}")
        return 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT)
    except StreamidxError as error:
        terminal.print_notice(f"streamidx: error: {error.flag_message}")
        return FAILED
    except OSError as error:
        terminal.print_notice(f"streamidx: error: {error}")
        return FAILED
    except MemoryError:
        terminal.print_notice(
            "streamidx: error: the machine ran out of memory. Lower --memory and run the same command again."
        )
        return FAILED


class _PandasBlocker:
    """pyarrow imports pandas wherever it is installed, which takes longer than most commands."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("the streamidx command does not load pandas", name=name)


def run() -> NoReturn:
    """The entry point of a process that does nothing else."""
    sys.meta_path.insert(0, _PandasBlocker())
    # Importing the libraries creates many objects, and no garbage.
    gc.set_threshold(200_000)
    # From the import of NumPy on, OpenBLAS's idle threads would spin on the other cores for a tenth of a second.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    signal.signal(signal.SIGTERM, _raise_interrupt)
    status = main(sys.argv[1:])
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    # Everything is on disk. A normal exit would wait for the tasks in flight, then finalize the interpreter.
    os._exit(status)


def _raise_interrupt(signal_number: int, _: object) -> NoReturn:
    raise KeyboardInterrupt(signal_number)
