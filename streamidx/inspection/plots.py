"""Plots of an index and of its LSA."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from streamidx.docstore.fields import to_group_keys
from streamidx.errors import OptionError
from streamidx.inspection.distributions import Distributions, Histogram, read_distributions
from streamidx.kernels.types import F32
from streamidx.option_parsers import abbreviate
from streamidx.reader.index_reader import IndexReader
from streamidx.storage.outputs import parse_output_path, stage_output_file

# The resident memory that importing matplotlib adds.
MATPLOTLIB_BYTES = 40 << 20
_MARKED_MIN_DF = (1, 2, 5, 10, 100)
_LENGTH_BINS = 50
_AXIS_TERMS = 5
# matplotlib's ten default colors, with gray last, for the remaining values.
_PALETTE = ("C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9", "C7")
_MAX_LABEL_LENGTH = 30


def parse_plot_path(location: Any) -> Path:
    return parse_output_path(location, ".png", ".svg", ".pdf")


@contextmanager
def open_figure(path: Path, overwrite: bool) -> Iterator[Any]:
    """Yield a figure, and save it afterwards. A missing matplotlib or an existing file is refused first."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise OptionError("--plot needs matplotlib. Install it with: pip install 'streamidx[plot]'") from None
    with stage_output_file(path, overwrite) as staged_path:
        figure = Figure(layout="constrained", dpi=120)
        yield figure
        figure.savefig(staged_path)


def plot_index(path: Path, plot_path: Path, overwrite: bool) -> None:
    with open_figure(plot_path, overwrite) as figure:
        draw_index(figure, read_distributions(IndexReader.open(path)))


def draw_index(figure: Any, statistics: Distributions) -> None:
    figure.set_size_inches(14, 4.4)
    ranks, lengths, pruning = figure.subplots(1, 3)
    ranks.set(title="Term frequency by rank", xlabel="rank of the term", ylabel="occurrences")
    lengths.set(title="Document lengths", xlabel="terms in the document", ylabel="documents per doubling of length")
    pruning.set(title="Vocabulary left at each --min-df", xlabel="--min-df", ylabel="terms")
    if len(statistics.counts.values):
        _draw_ranks(ranks, statistics.counts)
        _draw_lengths(lengths, statistics.lengths)
        _draw_pruning(pruning, statistics.df)
    for axes in figure.axes:
        axes.grid(alpha=0.25)


def _draw_ranks(axes: Any, counts: Histogram) -> None:
    last_ranks = np.cumsum(counts.frequencies[::-1])
    ranks = np.column_stack([last_ranks - counts.frequencies[::-1] + 1, last_ranks]).ravel()
    axes.loglog(ranks, np.repeat(counts.values[::-1], 2), marker=".", markevery=[0])


def _draw_lengths(axes: Any, lengths: Histogram) -> None:
    values, frequencies = lengths
    # Integer edges make the bins unequal on a log scale, so each count is divided by its bin's width.
    edges = np.unique(np.geomspace(values[values > 0][0], values[-1] + 1, _LENGTH_BINS).round()) - 0.5
    axes.stairs(np.histogram(values, edges, weights=frequencies)[0] / np.diff(np.log2(edges)), edges, fill=True)
    axes.yaxis.set_major_formatter("{x:,.10g}")
    median = values[np.cumsum(frequencies).searchsorted(frequencies.sum() / 2)]
    empty_count = frequencies[values == 0].sum()
    axes.set(xscale="log", title=f"{axes.get_title()} (median {median:,}; {empty_count:,} empty)")


def _draw_pruning(axes: Any, df: Histogram) -> None:
    term_counts = np.cumsum(df.frequencies[::-1])[::-1]
    axes.loglog([1, *df.values], [term_counts[0], *term_counts], drawstyle="steps-pre")
    for min_df in _MARKED_MIN_DF:
        if terms := df.frequencies[df.values >= min_df].sum():
            axes.plot(min_df, terms, "o", label=f"{min_df} leaves {terms:,}")
    axes.legend(loc="lower left")


def draw_documents(
    figure: Any,
    points: F32,
    document_count: int,
    variance_ratios: Sequence[float],
    top_terms: Sequence[Sequence[str]],
    colors: tuple[str, pa.Array] | None = None,
) -> None:
    """`colors` is a column's name, and its value for each point."""
    figure.set_size_inches(9, 7.5)
    axes = figure.subplots()
    # The more points, the smaller and fainter, so that dense regions keep their shape.
    size, alpha = np.clip(5e4 / len(points), 2, 30), np.clip(40 / len(points) ** 0.5, 0.15, 0.8)
    style = {"s": size, "alpha": alpha, "linewidths": 0, "rasterized": True}
    if colors is None:
        axes.scatter(*points.T, **style)
    else:
        _draw_colored_points(axes, points, *colors, style)
    sample = f"{len(points):,} of " if len(points) < document_count else ""
    axes.set_title(f"{sample}{document_count:,} documents")
    for i, set_label in enumerate([axes.set_xlabel, axes.set_ylabel]):
        terms = textwrap.shorten(", ".join(filter(_has_glyphs, top_terms[i][:_AXIS_TERMS])), 60)
        set_label(
            f"component {i} ({variance_ratios[i]:.1%} of the variance){': ' * bool(terms)}{terms}", parse_math=False
        )
    axes.grid(alpha=0.25)


def _draw_colored_points(axes: Any, points: F32, name: str, values: pa.Array, style: dict[str, Any]) -> None:
    """Many distinct numbers get a color bar. Anything else gets a legend of its most frequent values."""
    from matplotlib.lines import Line2D

    is_numeric = any(test(values.type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal))
    # Python's datetime cannot hold every timestamp.
    labels = to_group_keys(values, pa.string() if pa.types.is_temporal(values.type) else values.type).to_pylist()
    labels = [None if label != label else label for label in labels]  # NaN
    counts = Counter(labels)
    if is_numeric and len(counts) > len(_PALETTE):
        scatter = axes.scatter(*points.T, c=np.array(labels, float), plotnonfinite=True, **style)
        scatter.set_cmap(scatter.get_cmap().with_extremes(bad=_PALETTE[-1]))
        axes.figure.colorbar(scatter).set_label(_format_label(name), parse_math=False)
        return
    has_others = len(counts) > len(_PALETTE)
    palette = dict(zip((label for label, _ in counts.most_common(len(_PALETTE) - has_others)), _PALETTE, strict=False))
    axes.scatter(*points.T, c=[palette.get(label, _PALETTE[-1]) for label in labels], **style)
    texts = [_format_label(label) for label in palette] + [f"{len(counts) - len(palette):,} others"] * has_others
    handles = [Line2D([], [], color=color, marker="o", linestyle="") for color in _PALETTE[: len(texts)]]
    legend = axes.figure.legend(handles, texts, title=_format_label(name), loc="outside right upper")
    for text in (legend.get_title(), *legend.get_texts()):
        text.set_parse_math(False)


def _format_label(value: Any) -> str:
    text = "(null)" if value is None else abbreviate(str(value), _MAX_LABEL_LENGTH)
    return text if _has_glyphs(text) else ascii(text)


def _has_glyphs(term: str) -> bool:
    """Missing glyphs would be rendered as boxes. The command still prints such terms."""
    from matplotlib.font_manager import FontProperties, findfont, get_font

    font = get_font(findfont(FontProperties()))
    return term.isprintable() and all(font.get_char_index(ord(character)) for character in term)
