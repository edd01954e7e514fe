"""The calls on indexes and matrices, each compared with its equivalent in scikit-learn, SciPy or pyarrow."""

import functools
import pickle
import shutil
from collections.abc import Iterator

import numpy as np
import pyarrow.parquet as pq
import scipy.sparse
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfTransformer, TfidfVectorizer
from sparse_dot_topn import sp_matmul_topn

import streamidx
import streamidx.sklearn
from benchmarks.jobs.comparison import Comparison, Workspace, measure_comparisons, measure_once
from benchmarks.peers import THREADS


class Fixture(Workspace):
    def __init__(self, source: str, queries_file: str, directory: str) -> None:
        super().__init__(source, queries_file, directory)
        self.path = self.index.path
        measure_once(self.refit)
        self.term_matrix = self.matrix.T.tocsr()
        self.matrix_file = self.make_path(".npz")
        scipy.sparse.save_npz(self.matrix_file, self.matrix, compressed=False)

    def refit(self) -> None:
        """The baseline of every write. It takes seconds, so the other baselines use what it leaves."""
        self.peer = TfidfVectorizer(dtype=np.float32)
        self.matrix = self.peer.fit_transform(self.documents)

    def find_top_k(self, rows):
        return sp_matmul_topn(rows, self.term_matrix, 10, sort=True, n_threads=min(THREADS, rows.shape[0]))


def _iter_read_calls(fixture: Fixture) -> Iterator[Comparison]:
    index, peer, matrix, query, text = (
        fixture.index,
        fixture.peer,
        fixture.matrix,
        fixture.queries[0],
        fixture.documents[7],
    )
    names, analyze, pickled = peer.get_feature_names_out(), peer.build_analyzer(), pickle.dumps((peer, matrix))
    load = functools.partial(scipy.sparse.load_npz, fixture.matrix_file)
    unpickle = functools.partial(pickle.loads, pickled)

    def keywords():
        row = matrix[7]
        return names[row.indices[np.argsort(-row.data)[:10]]]

    yield "open", lambda: streamidx.open(fixture.path), "unpickling a model", unpickle
    yield "info", lambda: streamidx.info(fixture.path), "unpickling a model", unpickle
    yield "check", lambda: streamidx.check(fixture.path), "SciPy's check_format", lambda: load().check_format()
    yield "search", lambda: index.search(query), "sparse_dot_topn", lambda: fixture.find_top_k(peer.transform([query]))
    yield (
        "search_many",
        lambda: index.search_many(fixture.queries),
        "sparse_dot_topn",
        lambda: fixture.find_top_k(peer.transform(fixture.queries)),
    )
    yield "similar", lambda: index.similar("d7"), "sparse_dot_topn", lambda: fixture.find_top_k(matrix[7])
    yield "keywords", lambda: index.keywords("d7"), "sorting a row", keywords
    yield (
        "explain",
        lambda: index.explain(query, "d7"),
        "SciPy's multiply",
        lambda: peer.transform([query]).multiply(matrix[7]),
    )
    yield "analyze", lambda: index.analyze(text), "scikit-learn", lambda: analyze(text)
    yield "transform", lambda: index.transform(fixture.queries), "scikit-learn", lambda: peer.transform(fixture.queries)
    yield "vectorizer, pickled", lambda: pickle.dumps(index.vectorizer()), "scikit-learn", lambda: pickle.dumps(peer)
    yield "matrices", lambda: list(index.matrices()), "SciPy's load_npz", load
    yield "matrix", index.matrix, "SciPy's load_npz", load
    yield "vocabulary", lambda: index.vocabulary().read_all(), "scikit-learn", peer.get_feature_names_out
    yield "documents", lambda: index.documents().read_all(), "reading Parquet", lambda: pq.read_table(fixture.source)


def _iter_write_calls(fixture: Fixture) -> Iterator[Comparison]:
    index, matrix, documents, make_path = fixture.index, fixture.matrix, fixture.documents, fixture.make_path
    counts, components = streamidx.sklearn.CountVectorizer().fit_transform(documents), min(20, len(index) // 2)
    extra_rows = fixture.table.slice(0, len(index) // 100 + 1)

    without_positions = streamidx.build(fixture.source, make_path(), positions=False)
    # An index of a directory, from which a small file is then removed.
    directory = make_path()
    directory.mkdir()
    shutil.copy(fixture.source, directory / "large.parquet")
    pq.write_table(extra_rows, directory / "small.parquet")
    outdated = streamidx.build(directory, make_path())
    (directory / "small.parquet").unlink()

    for task, call in {
        "build from a file": lambda: streamidx.build(fixture.source, make_path()),
        "build from a table": lambda: streamidx.build(fixture.table, make_path()),
        "build from texts": lambda: streamidx.build(streamidx.texts(documents), make_path()),
        "append": lambda: streamidx.append(fixture.copy_index(), extra_rows),
        "delete": lambda: streamidx.delete(fixture.copy_index(), ["d7"]),
        "append, sync=True": lambda: streamidx.append(fixture.copy_index(outdated), directory, sync=True),
        "upgrade_index": lambda: streamidx.upgrade_index(fixture.copy_index(without_positions)),
        "merge": lambda: streamidx.merge([fixture.path, fixture.copy_index()], make_path()),
        "sklearn.TfidfVectorizer": lambda: streamidx.sklearn.TfidfVectorizer().fit_transform(documents),
        "sklearn.CountVectorizer": lambda: streamidx.sklearn.CountVectorizer().fit_transform(documents),
    }.items():
        yield task, call, "scikit-learn's fit_transform", fixture.refit
    yield (
        "reweigh",
        lambda: streamidx.reweigh(fixture.copy_index(), tf="log"),
        "TfidfTransformer",
        lambda: TfidfTransformer(sublinear_tf=True).fit_transform(counts),
    )
    yield (
        "export",
        lambda: streamidx.export(index, make_path(".npz")),
        "SciPy's save_npz",
        lambda: scipy.sparse.save_npz(make_path(".npz"), matrix, compressed=False),
    )
    yield (
        "neighbors",
        lambda: streamidx.neighbors(index, make_path(".parquet"), k=10),
        "sparse_dot_topn",
        lambda: fixture.find_top_k(matrix),
    )
    yield (
        "lsa",
        lambda: streamidx.lsa(index, make_path(), components=components),
        "TruncatedSVD",
        lambda: TruncatedSVD(components).fit_transform(matrix),
    )


def compare_entry_points(source: str, queries_file: str, directory: str) -> list[dict]:
    fixture = Fixture(source, queries_file, directory)
    return measure_comparisons(_iter_read_calls(fixture), _iter_write_calls(fixture))
