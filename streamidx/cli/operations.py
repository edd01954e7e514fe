"""What the long-running commands have in common: progress, timing and the summary."""

import argparse
import shlex
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from streamidx.cli.terminal import format_count, format_sample, print_notice, show_progress
from streamidx.options import Running

if TYPE_CHECKING:
    from streamidx.execution.progress import ProgressCallback
    from streamidx.indexer.report import Report

Result = TypeVar("Result")

_RENUMBERED = (
    "The matrix's columns may have been renumbered. A model trained before this needs the vectorizer that was saved "
    "with it (index.vectorizer()), or training again."
)


def is_quiet(arguments: argparse.Namespace) -> bool:
    return getattr(arguments, "quiet", False)


def call_function(
    function: Callable[..., Result], arguments: argparse.Namespace, *values: Any, **keywords: Any
) -> tuple[Result, float]:
    """Call a public function with the command's options and progress bars. Return its result and the seconds taken."""
    start_time = time.perf_counter()
    for group in vars(function)["option_groups"]:
        keywords |= group.select_keywords(vars(arguments))
    with show_progress(is_quiet(arguments)) as progress:
        result = function(*values, overwrite=arguments.overwrite, progress=progress, **keywords)
    return result, time.perf_counter() - start_time


def run_operation(
    arguments: argparse.Namespace,
    operation: Callable[[Running, "ProgressCallback | None"], "Report"],
    format_headline: Callable[["Report"], str],
) -> "Report":
    running, start_time = Running.from_keywords(vars(arguments)), time.perf_counter()
    with show_progress(running.quiet) as progress:
        report = operation(running, progress)
    directory = getattr(arguments, "output", None) or arguments.index
    totals = f"{directory} has {format_count(report.documents, 'document')} and {format_count(report.terms, 'term')}"
    if running.quiet:
        if report.skipped:
            print_notice(
                f"{format_count(report.skipped, 'bad row')} skipped; `streamidx info {directory}` names the list."
            )
    elif not report.changed:
        print_notice(f"Nothing to do: {totals} already.")
    else:
        print_notice(
            f"{format_headline(report)} in {time.perf_counter() - start_time:.1f} s: {totals}."
            f"{format_read_summary(report)}"
        )
        for notice in iter_read_notices(report):
            print_notice(notice)
        if report.renumbered:
            print_notice(_RENUMBERED)
    return report


def iter_read_notices(report: "Report") -> Iterator[str]:
    """Yield what the readers ignored or replaced, and the flags that would read the sources differently."""
    from streamidx.sources.columns import suggest_id_column

    blank_rows, repeated_headers, replaced_surrogates, possible_headers = report.read_counts
    if blank_rows:
        yield f"{format_count(blank_rows, 'blank row')} ignored. If they are null values, pass --keep-blank-rows."
    if repeated_headers:
        yield f"{format_count(repeated_headers, 'repeated header')} ignored."
    if possible_headers:
        yield (
            f"{format_count(possible_headers, 'row')} of a one-column file equal to its header kept as text. "
            "If the file is a concatenation, pass its parts as sources."
        )
    if replaced_surrogates:
        yield f"{format_count(replaced_surrogates, 'unpaired surrogate')} replaced with U+FFFD."
    if report.columns and (name := suggest_id_column(report.columns)):
        yield f"The ids are record numbers. If {name} holds them, pass --id-column {shlex.quote(name)}."


def format_read_summary(report: "Report") -> str:
    if report.columns is None:
        return ""
    text, id, unused = report.columns
    parts = [
        f"text: {' + '.join(text)}" if text else "",
        f"id: {id or 'record number'}",
        f"not used: {format_sample(unused)}" if unused else "",
        format_count(report.repeated_ids, "repeated id") if report.repeated_ids else "",
        f"{report.empty:,} empty, {report.skipped:,} skipped",
    ]
    return f" ({'; '.join(filter(None, parts))})"
