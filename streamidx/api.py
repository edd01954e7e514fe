"""The public functions. Their keywords are the flags' names.

A new one takes `@public(its option groups)` and `**options: Unpack[...]`; then run scripts/reference.py.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Unpack, overload

from streamidx.execution.progress import get_progress
from streamidx.index import Index
from streamidx.option_parsers import is_collection, parse_switch
from streamidx.options import (
    Analysis,
    Decomposition,
    Deduplication,
    Filtering,
    Overlap,
    Ranking,
    Reading,
    Running,
    Similarity,
    Weighting,
    Word2Vec,
    parse_index_path,
)
from streamidx.reader.index_reader import IndexReader
from streamidx.signatures import public
from streamidx.storage.outputs import parse_output_path

if TYPE_CHECKING:
    import pyarrow as pa

    from streamidx import option_types
    from streamidx.decomposition.model import Lsa
    from streamidx.deduplication.dedupe import DuplicatesReport
    from streamidx.deduplication.overlap import OverlapReport
    from streamidx.indexer.embed import EmbeddingReport
    from streamidx.indexer.public_reports import AppendReport, DeleteReport, UpdateReport
    from streamidx.similarity_join.neighbors import NeighborsReport
    from streamidx.word_vectors.model import WordVectors

Location: TypeAlias = str | os.PathLike[str]

# Each function imports what it needs, so that a program that only searches never loads the sources or the indexer.


@public()
def open(path: Location) -> Index:
    """A snapshot of a finished index."""
    return Index(IndexReader.open(parse_index_path(path)))


@public(Reading, Analysis, Weighting, Running, overwrite="if True, replace a finished index that holds other content")
def build(
    sources: Any, path: Location, *, overwrite: bool = False, **options: "Unpack[option_types.BuildOptions]"
) -> Index:
    """Index sources into a directory. Called again, it resumes an interrupted build, or opens the finished one."""
    from streamidx.indexer.build import build

    groups = (
        Reading.from_keywords(options),
        Analysis.from_keywords(options),
        Weighting.from_keywords(options),
        Running.from_keywords(options),
    )
    build(sources, parse_index_path(path), *groups, parse_switch(overwrite, "overwrite"), get_progress(options))
    return open(path)


@public(
    Running,
    inherited=Reading,
    replace="if True, swap the rows of changed files and of repeated ids",
    sync="if True, replace, and also remove the rows of files that are gone from the given directories",
)
def append(
    path: Location,
    sources: Any,
    *,
    replace: bool = False,
    sync: bool = False,
    **options: "Unpack[option_types.AppendOptions]",
) -> "AppendReport":
    """Add the sources that are not indexed yet. `replace` swaps the rows of changed files and repeated ids.

    `sync` does too, and removes the rows of files that are gone from the given directories.
    """
    from streamidx.indexer.append import append
    from streamidx.indexer.public_reports import AppendReport

    report = append(
        parse_index_path(path),
        sources,
        Reading.select_keywords(options),
        Running.from_keywords(options),
        parse_switch(replace, "replace"),
        get_progress(options),
        parse_switch(sync, "sync"),
    )
    return AppendReport.from_report(report)


@public(Filtering, Running, ids="the ids of the rows to remove")
def delete(
    path: Location,
    ids: Iterable[str | int] | str | int | None = None,
    **options: "Unpack[option_types.DeleteOptions]",
) -> "DeleteReport":
    """Remove every row that has one of the ids, or else that passes `match` and `where`.

    The report's `missing_ids` are those that were not there.
    """
    from streamidx.indexer.delete import delete
    from streamidx.indexer.public_reports import DeleteReport

    report = delete(
        parse_index_path(path),
        ids,
        Running.from_keywords(options),
        get_progress(options),
        Filtering.from_keywords(options),
    )
    return DeleteReport.from_report(report)


@public(Running, inherited=Weighting)
def reweigh(path: Location, **options: "Unpack[option_types.ReweighOptions]") -> "UpdateReport":
    """Change the weighting options that are named. None returns one to its default."""
    from streamidx.indexer.public_reports import UpdateReport
    from streamidx.indexer.reweigh import reweigh

    report = reweigh(
        parse_index_path(path),
        Weighting.select_keywords(options),
        Running.from_keywords(options),
        get_progress(options),
    )
    return UpdateReport.from_report(report)


@public(Running)
def upgrade_index(path: Location, **options: "Unpack[option_types.UpgradeIndexOptions]") -> "UpdateReport":
    """Convert an index to the current format, and add positions where its text is stored."""
    from streamidx.indexer.public_reports import UpdateReport
    from streamidx.indexer.upgrade import upgrade

    report = upgrade(parse_index_path(path), Running.from_keywords(options), get_progress(options))
    return UpdateReport.from_report(report)


@public(
    Running,
    model="a hub name, a directory, or an object with encode(texts); by default the index's model, or all-MiniLM-L6-v2",
    overwrite="encode every row again, as another model requires",
)
def embed_documents(
    path: Location,
    model: Any = None,
    *,
    overwrite: bool = False,
    **options: "Unpack[option_types.EmbedDocumentsOptions]",
) -> "EmbeddingReport":
    """Store a vector for each row that has none, for dense and hybrid scoring."""
    from streamidx.indexer.embed import embed_documents

    model, overwrite = Ranking(model=model).model, parse_switch(overwrite, "overwrite")
    running = Running.from_keywords(options)
    return embed_documents(parse_index_path(path), model, running, overwrite, get_progress(options))


@public(Running, paths="the directories of the indexes to join", path="the directory for the result")
def merge(
    paths: Iterable[Location],
    path: Location,
    *,
    overwrite: bool = False,
    **options: "Unpack[option_types.MergeOptions]",
) -> Index:
    """Join indexes, in the order given, into a new one."""
    from streamidx.indexer.merge import merge

    source_paths: Any = paths if is_collection(paths) else [paths]
    merge(
        [parse_index_path(source) for source in source_paths],
        parse_index_path(path),
        Running.from_keywords(options),
        parse_switch(overwrite, "overwrite"),
        get_progress(options),
    )
    return open(path)


@public(Running, file="the .npz, .mtx or .parquet file to write")
def export(
    index: Index | Location,
    file: Location,
    *,
    overwrite: bool = False,
    **options: "Unpack[option_types.ExportOptions]",
) -> list[Path]:
    """Write the matrix as .npz, .mtx or .parquet. Returns that file, the vocabulary's and the ids'."""
    from streamidx.exporters import WRITERS, export

    return export(
        _open_if_path(index),
        parse_output_path(file, *WRITERS),
        Running.from_keywords(options),
        overwrite,
        get_progress(options),
    )


@public(Filtering, Running, file="the .parquet or .jsonl file to write", ids="the ids of the documents to write")
def export_documents(
    index: Index | Location,
    file: Location,
    match: str | None = None,
    where: Any = None,
    ids: Iterable[str | int] | str | int | None = None,
    *,
    overwrite: bool = False,
    **options: "Unpack[option_types.ExportDocumentsOptions]",
) -> int:
    """Write the documents that pass the filters, or those with `ids`, to Parquet or JSON Lines. Returns their count."""
    from streamidx.docstore.lookup import normalize_ids
    from streamidx.exporters.documents import export_documents
    from streamidx.exporters.row_files import parse_row_file_path

    searcher, filtering = (
        _open_if_path(index).searcher,
        Filtering.from_keywords({**options, "match": match, "where": where}),
    )
    rows = searcher.iter_selected_rows(filtering, None if ids is None else normalize_ids(ids))
    return export_documents(
        searcher.reader,
        rows,
        parse_row_file_path(file),
        Running.from_keywords(options),
        overwrite,
        get_progress(options),
    )


@public(
    Running,
    file="the Parquet file to write",
    k="terms for each document or group",
    by="a kept column, or an array with a label for each row",
)
def keywords(
    index: Index | Location,
    file: Location | None = None,
    *,
    k: int = 10,
    by: str | Iterable[Any] | None = None,
    overwrite: bool = False,
    **options: "Unpack[option_types.KeywordsOptions]",
) -> Any:
    """Write every document's keywords to a Parquet file, and return its path.

    With `by`, they are the terms that set each label, or value of a kept column, apart: a table, if no file is given.
    """
    from streamidx.keyword_extraction.documents import keywords

    path = None if file is None else parse_output_path(file, ".parquet")
    return keywords(
        _open_if_path(index).reader, path, by, k, Running.from_keywords(options), overwrite, get_progress(options)
    )


@overload
def neighbors(
    index: Index | Location,
    file: Location,
    k: int | None = None,
    *,
    against: Any = None,
    overwrite: bool = False,
    **options: "Unpack[option_types.NeighborsOptions]",
) -> "NeighborsReport": ...


@overload
def neighbors(
    index: Index | Location,
    file: None = None,
    k: int | None = None,
    *,
    against: Any = None,
    **options: "Unpack[option_types.NeighborsOptions]",
) -> "pa.Table": ...


@public(
    Similarity,
    Reading,
    Running,
    file="the Parquet file to write; without one, the result is a table in memory",
    against="a source whose rows are matched to the index's documents",
)
def neighbors(
    index: Index | Location,
    file: Location | None = None,
    k: int | None = None,
    *,
    against: Any = None,
    overwrite: bool = False,
    **options: "Unpack[option_types.NeighborsOptions]",
) -> "NeighborsReport | pa.Table":
    """Find each document's k nearest (10), or all pairs from `min_score` up.

    With a `file`, it returns a report, and resumes if it is called again.
    """
    from streamidx.similarity_join.neighbors import collect_neighbors, neighbors

    reader, progress = _open_if_path(index).reader, get_progress(options)
    groups = (
        Similarity.from_keywords({**options, "k": k}),
        against,
        Reading.from_keywords(options),
        Running.from_keywords(options),
    )
    if file is None:
        return collect_neighbors(reader, *groups, progress)
    return neighbors(reader, parse_output_path(file, ".parquet"), *groups, overwrite, progress)


@public(
    Deduplication,
    Running,
    file="the .parquet or .jsonl file for the surviving documents",
    duplicates="the .parquet or .jsonl file that lists the others",
)
def remove_duplicates(
    index: Index | Location,
    file: Location | None = None,
    duplicates: Location | None = None,
    *,
    overwrite: bool = False,
    **options: "Unpack[option_types.RemoveDuplicatesOptions]",
) -> "DuplicatesReport":
    """Write the documents that are not near-duplicates to `file`, and list the others in `duplicates`. It resumes."""
    from streamidx.deduplication.dedupe import remove_duplicates
    from streamidx.exporters.row_files import parse_row_file_paths

    path, duplicates_path = parse_row_file_paths(file, duplicates)
    groups = Deduplication.from_keywords(options), Running.from_keywords(options)
    return remove_duplicates(
        _open_if_path(index).reader, path, duplicates_path, *groups, overwrite, get_progress(options)
    )


@public(
    Overlap,
    Reading,
    Running,
    file="the .parquet or .jsonl file for each row's coverage",
    against="the source to look for, such as a test set",
    documents="the .parquet or .jsonl file that lists the documents that share an n-gram with it",
)
def measure_overlap(
    index: Index | Location,
    file: Location | None = None,
    against: Any = None,
    documents: Location | None = None,
    *,
    overwrite: bool = False,
    **options: "Unpack[option_types.MeasureOverlapOptions]",
) -> "OverlapReport":
    """Write each row of `against`'s n-gram coverage to `file`, and list the contaminated `documents`. It resumes."""
    from streamidx.deduplication.overlap import measure_overlap
    from streamidx.exporters.row_files import parse_row_file_paths

    path, documents_path = parse_row_file_paths(file, documents)
    groups = Overlap.from_keywords(options), Reading.from_keywords(options), Running.from_keywords(options)
    return measure_overlap(
        _open_if_path(index).reader, path, documents_path, against, *groups, overwrite, get_progress(options)
    )


@public(
    Decomposition,
    Running,
    folder="the directory to write",
    plot="a .png, .svg or .pdf file for the documents in the first two dimensions",
    color="a kept column that colors the plot",
)
def lsa(
    index: Index | Location,
    folder: Location,
    *,
    plot: Location | None = None,
    color: str | None = None,
    overwrite: bool = False,
    **options: "Unpack[option_types.LsaOptions]",
) -> "Lsa":
    """Write the documents' vectors in a few dimensions to a directory, with the components that give them."""
    from streamidx.decomposition.lsa import lsa
    from streamidx.inspection.plots import parse_plot_path

    groups = Decomposition.from_keywords(options), Running.from_keywords(options)
    plot_path = None if plot is None else parse_plot_path(plot)
    return lsa(
        _open_if_path(index), parse_output_path(folder), *groups, plot_path, color, overwrite, get_progress(options)
    )


@public(folder="the directory that `lsa` wrote")
def open_lsa(folder: Location) -> "Lsa":
    """What `lsa` wrote. It projects new text without the index."""
    from streamidx.decomposition.model import Lsa

    return Lsa(parse_output_path(folder))


@public(Word2Vec, Running, file="the file for the vectors: .bin is binary, .txt or .vec is text")
def train_word2vec(
    index: Index | Location,
    file: Location,
    *,
    overwrite: bool = False,
    **options: "Unpack[option_types.TrainWord2VecOptions]",
) -> "WordVectors":
    """Train word vectors on the index's token sequences, and write them in word2vec's format. It resumes."""
    from streamidx.word_vectors.formats import parse_vectors_path
    from streamidx.word_vectors.training import train_word2vec

    groups = Word2Vec.from_keywords(options), Running.from_keywords(options)
    path, opened = parse_vectors_path(file), _open_if_path(index)
    return train_word2vec(opened.reader, opened.searcher.analyzer, path, *groups, overwrite, get_progress(options))


@public(plot="a .png, .svg or .pdf file for the distributions of terms and document lengths")
def info(path: Location, *, plot: Location | None = None, overwrite: bool = False) -> dict[str, Any]:
    """What `streamidx info --json` prints. It answers for an unfinished build too, unless asked for a plot."""
    from streamidx.inspection.summary import summarize

    if plot is not None:
        from streamidx.inspection.plots import parse_plot_path, plot_index

        plot_index(parse_index_path(path), parse_plot_path(plot), overwrite)
    return summarize(parse_index_path(path))


@public(Running)
def check(path: Location, **options: "Unpack[option_types.CheckOptions]") -> list[str]:
    """Verify every checksum and invariant. Returns a message for each damaged file, so none for a valid index."""
    from streamidx.inspection.checking import find_damage

    return find_damage(parse_index_path(path), Running.from_keywords(options), get_progress(options))


def _open_if_path(index: Index | Location) -> Index:
    return index if isinstance(index, Index) else open(index)


@public(Running)
def compile_kernels(**options: "Unpack[option_types.CompileKernelsOptions]") -> Path:
    """Compile every kernel that is not cached yet, and return the cache's directory."""
    from streamidx.precompile import compile_kernels

    return compile_kernels(Running.from_keywords(options), get_progress(options))
