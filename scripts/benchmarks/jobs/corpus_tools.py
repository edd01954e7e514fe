"""Duplicates, overlap, word vectors and static embeddings, each compared with the usual tool."""

import itertools
import re
from collections.abc import Iterator

import faiss
import numpy as np
import pyarrow as pa
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import streamidx
from benchmarks.jobs.comparison import Comparison, Workspace, measure_comparisons
from benchmarks.jobs.embeddings import STATIC_MODEL
from benchmarks.peers import gensim, rensa, tantivy

# model2vec cuts a text to about as many characters as its limit of tokens takes.
_MAX_TOKENS, _TOKEN_CHARACTERS = 512, 6
_OVERLAP_NGRAM, _TEST_ROWS, _TEST_CHARACTERS = 8, 100, 300


def _iter_ngrams(text: str) -> Iterator[tuple[str, ...]]:
    words = re.findall(r"\w+", text.lower())
    return zip(*(words[start:] for start in range(_OVERLAP_NGRAM)), strict=False)


def _iter_cleaning_calls(workspace: Workspace) -> Iterator[Comparison]:
    index, documents, make_path = workspace.index, workspace.documents, workspace.make_path
    test_texts = [text[:_TEST_CHARACTERS] for text in documents[:: max(1, len(documents) // _TEST_ROWS)]]

    def find_shared_ngrams() -> list[set]:
        test_ngrams = {ngram for text in test_texts for ngram in _iter_ngrams(text)}
        return [test_ngrams.intersection(_iter_ngrams(text)) for text in documents]

    yield (
        "remove_duplicates",
        lambda: streamidx.remove_duplicates(index, duplicates=make_path(".parquet")),
        "rensa",
        lambda: rensa.count_duplicates(workspace.source, 0.8),
    )
    yield (
        "measure_overlap",
        lambda: streamidx.measure_overlap(index, make_path(".parquet"), against=pa.table({"text": test_texts})),
        "a Python set of n-grams",
        find_shared_ngrams,
    )


def _compare_word2vec(workspace: Workspace) -> Comparison:
    tokenized = workspace.make_path()
    tokenized.mkdir()
    gensim.prepare(workspace.source, str(tokenized))
    return (
        "train_word2vec, one epoch",
        lambda: streamidx.train_word2vec(workspace.index, workspace.make_path(".bin"), epochs=1),
        "gensim",
        lambda: gensim.train_word2vec(str(tokenized), "skipgram", 1, str(workspace.make_path(".bin"))),
    )


class StaticEncoder:
    """What model2vec does: the normalized mean of the tokens' vectors."""

    def __init__(self, tokenizer_file: str, weights_file: str) -> None:
        tokenizer, self._table = Tokenizer.from_file(tokenizer_file), load_file(weights_file)["embeddings"]
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1

    def encode(self, texts: list[str]) -> np.ndarray:
        prefixes = [text[: _MAX_TOKENS * _TOKEN_CHARACTERS] for text in texts]
        encodings = self._tokenizer.encode_batch(prefixes, add_special_tokens=False)
        sums = np.stack([self._table[encoding.ids[:_MAX_TOKENS]].sum(0) for encoding in encodings])
        return sums / (np.linalg.norm(sums, axis=1, keepdims=True) + 1e-32)


def _iter_embedding_calls(workspace: Workspace, tantivy_directory: str) -> Iterator[Comparison]:
    files = [hf_hub_download(STATIC_MODEL, name) for name in ("tokenizer.json", "model.safetensors")]
    yield (
        "embed_documents, static",
        lambda: streamidx.embed_documents(workspace.copy_index(), STATIC_MODEL),
        "tokenizers and NumPy",
        lambda: np.save(workspace.make_path(".npy"), StaticEncoder(*files).encode(workspace.documents)),
    )
    streamidx.embed_documents(path := workspace.copy_index(), STATIC_MODEL)
    index, encoder, queries = streamidx.open(path), StaticEncoder(*files), itertools.cycle(workspace.queries)
    vectors, keyword_searcher = np.concatenate(list(index.vectors())), tantivy.TextSearcher(tantivy_directory)
    flat_index = faiss.IndexFlatIP(vectors.shape[1])
    flat_index.add(vectors)

    def search_both(query: str) -> object:
        return flat_index.search(encoder.encode([query]), 10), keyword_searcher.search(query, 10)

    yield (
        "search, dense",
        lambda: index.search(next(queries), scoring="dense"),
        "faiss",
        lambda: flat_index.search(encoder.encode([next(queries)]), 10),
    )
    yield (
        "search, hybrid",
        lambda: index.search(next(queries), scoring="hybrid"),
        "faiss and tantivy, without fusion",
        lambda: search_both(next(queries)),
    )


def compare_entry_points(source: str, queries_file: str, directory: str, tantivy_directory: str) -> list[dict]:
    workspace = Workspace(source, queries_file, directory)
    return measure_comparisons(
        _iter_cleaning_calls(workspace),
        [_compare_word2vec(workspace)],
        _iter_embedding_calls(workspace, tantivy_directory),
    )
