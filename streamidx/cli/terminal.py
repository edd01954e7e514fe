"""Standard error: notices, progress bars and summaries."""

import contextlib
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from streamidx.display import sanitize_text
from streamidx.messages import get_flag_message
from streamidx.option_parsers import abbreviate

if TYPE_CHECKING:
    from streamidx.execution.progress import ProgressCallback

_LINE_ESCAPES = str.maketrans({character: ascii(character)[1:-1] for character in "\t\n\r\u2028\u2029"})
_SAMPLE_SIZE = 5
# Enough for an ordinary path, whose end matters most.
_MAX_NAME_LENGTH = 200


def sanitize_line(text: str) -> str:
    """Like `sanitize_text`, and keep the text on one line."""
    return sanitize_text(text.translate(_LINE_ESCAPES))


def print_notice(message: str) -> None:
    tqdm_module = sys.modules.get("tqdm")
    with tqdm_module.tqdm.external_write_mode(sys.stderr) if tqdm_module else contextlib.nullcontext():
        print(sanitize_text(message), file=sys.stderr, flush=True)


class _NoticeHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := get_flag_message(record)) not in self.printed:
            self.printed.add(message)
            print_notice(message)


@contextlib.contextmanager
def show_notices(quiet: bool) -> Iterator[None]:
    """Show what the package logs, each message once. Warnings are shown even when quiet."""
    logger, handler = logging.getLogger("streamidx"), _NoticeHandler()
    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@contextlib.contextmanager
def show_progress(quiet: bool) -> Iterator["ProgressCallback | None"]:
    """One bar for each stage, on a terminal only."""
    if quiet or not sys.stderr.isatty():
        yield None
        return
    from streamidx.execution.progress import show_progress_bars

    with show_progress_bars() as callback:
        yield callback


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_sample(names: Sequence[str]) -> str:
    suffix = f" and {len(names) - _SAMPLE_SIZE:,} more" if len(names) > _SAMPLE_SIZE else ""
    return ", ".join(sanitize_line(abbreviate(name, _MAX_NAME_LENGTH)) for name in names[:_SAMPLE_SIZE]) + suffix


def format_size(size: float) -> str:
    for unit in ("B", "KB", "MB", "GB"):
        if size < 999.5:  # Three digits would show more as 1e+03.
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:.3g} TB"
