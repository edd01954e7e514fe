"""Encoders turn texts into vectors, and identify their model so that two models' vectors are never compared."""

import functools
import hashlib
import json
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from streamidx.concurrency import create_fork_safe_lock
from streamidx.embeddings.model_files import (
    ModelFiles,
    import_extra,
    locate_model,
    locate_recorded_model,
    read_settings,
)
from streamidx.embeddings.networks import Network, load_network
from streamidx.errors import InputError, OptionError, StreamidxError
from streamidx.kernels.types import F32
from streamidx.options import MB
from streamidx.storage.manifest import ModelRef, compute_digest

# Texts that are tokenized in one call, which releases the GIL.
_BATCH_SIZE = 64
# Characters for each token of the limit. Only that prefix is tokenized, and the longer one if it has too few tokens.
_USUAL_TOKEN_CHARACTERS, _MAX_TOKEN_CHARACTERS = 8, 256
_PROBE_TEXT = "The quick brown fox measured 42 kinds of memory, and wrote a report on each."
_FINGERPRINT_SIZE = 8
# Bytes of the runtime and the tokenizer, beside the weights.
_LIBRARY_BYTES = 60 * MB
_POOLING_FUNCTIONS = {
    "mean": lambda states: np.add.reduce(states) / len(states),
    "max": lambda states: states.max(axis=0),
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
}

_load_lock = create_fork_safe_lock()


class Encoder:
    """Thread-safe."""

    model: ModelRef
    normalizes = True
    is_static = False
    resident_bytes = 0
    working_bytes = 0  # for each thread

    def encode_texts(self, texts: Sequence[str], is_query: bool = False) -> tuple[F32, int]:
        """Return a vector for each text, which is zero for a blank one, and the number of truncated texts."""
        vectors, truncated_count = np.zeros((len(texts), self.model.dimensions), np.float32), 0
        positions = [position for position, text in enumerate(texts) if text and not text.isspace()]
        for start in range(0, len(positions), _BATCH_SIZE):
            batch = positions[start : start + _BATCH_SIZE]
            encoded, count = self._encode_batch([texts[position] for position in batch], is_query)
            if encoded.shape != (expected := (len(batch), self.model.dimensions)):
                raise InputError(f"{self.model.name} returned the shape {encoded.shape}, expected {expected}.")
            vectors[batch], truncated_count = encoded, truncated_count + count
        if not np.isfinite(vectors).all():
            raise InputError(f"{self.model.name} returned a vector with NaN or infinity.")
        return _normalize_rows(vectors) if self.normalizes else vectors, truncated_count

    def _encode_batch(self, texts: list[str], is_query: bool) -> tuple[F32, int]:
        raise NotImplementedError


class FileEncoder(Encoder):
    """A tokenizer, a network and pooling, as a model's files specify them."""

    def __init__(self, files: ModelFiles) -> None:
        self._files, self._settings = files, (settings := read_settings(files))
        self.normalizes, self.is_static = settings.normalizes, settings.is_static
        tokenizer_path, weight_paths = files.directory / "tokenizer.json", files.list_weight_paths()
        self._tokenizer, self._unknown_id = _load_tokenizer(tokenizer_path)
        (probe_ids,) = self._tokenize_texts(["a"])
        last_id = self._tokenizer.encode("a", add_special_tokens=False).ids[-1]
        self._suffix_length = probe_ids[::-1].index(last_id)  # the special tokens that end each text
        self._network = load_network(files, settings)
        self._query_network = self._network if files.query_weights == files.weights else None
        self._dimensions = self._network(np.array(probe_ids, np.int64)).shape[1]
        weight_bytes = sum(path.stat().st_size for path in weight_paths)
        self.resident_bytes = _LIBRARY_BYTES + 2 * weight_bytes + 20 * tokenizer_path.stat().st_size
        # Attention takes about 256 bytes for each pair of tokens.
        self.working_bytes = 0 if self.is_static else 256 * settings.max_tokens**2
        digests = []
        for path in tokenizer_path, *weight_paths:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())
        digest = compute_digest([digests, settings])
        self.model = ModelRef(files.name, digest, self._dimensions, files.revision, files.weights)

    def _load_query_network(self) -> Network:
        """Threads that start together would each load the weights."""
        with _load_lock:
            if self._query_network is None:
                files = self._files._replace(weights=self._files.query_weights)
                self._query_network = load_network(files, self._settings)
            return self._query_network

    def _encode_batch(self, texts: list[str], is_query: bool) -> tuple[F32, int]:
        settings, vectors, truncated_count = self._settings, np.zeros((len(texts), self._dimensions), np.float32), 0
        prefix = settings.query_prefix if is_query else settings.document_prefix
        network = (self._query_network or self._load_query_network()) if is_query else self._network
        usual_length, max_length = (settings.max_tokens * n for n in (_USUAL_TOKEN_CHARACTERS, _MAX_TOKEN_CHARACTERS))
        for position, ids in enumerate(self._tokenize_texts([prefix + text[:usual_length] for text in texts])):
            text = texts[position]
            if len(ids) <= settings.max_tokens and len(text) > usual_length:
                (ids,) = self._tokenize_texts([prefix + text[:max_length]])
            truncated_count += len(ids) > settings.max_tokens or len(text) > max_length
            if len(ids) > settings.max_tokens:
                del ids[settings.max_tokens - self._suffix_length : len(ids) - self._suffix_length]
            token_ids = np.array(ids, np.int64)
            if self.is_static:
                token_ids = token_ids[token_ids != self._unknown_id]
            if len(token_ids):
                vectors[position] = _POOLING_FUNCTIONS[settings.pooling](network(token_ids))
        return vectors, truncated_count

    def _tokenize_texts(self, texts: list[str]) -> list[list[int]]:
        texts = [text.lower() for text in texts] if self._settings.lowercases else texts
        return [item.ids for item in self._tokenizer.encode_batch(texts, add_special_tokens=not self.is_static)]


class ObjectEncoder(Encoder):
    """Wraps a user's object, and calls it on one thread at a time. Its vector for a fixed text identifies it."""

    def __init__(self, model: Any) -> None:
        self._object, self._lock = model, threading.Lock()
        name, probe = f"a {type(model).__name__} object", self._encode_batch([_PROBE_TEXT], False)[0]
        if probe.ndim != 2 or len(probe) != 1 or not probe.size or not np.isfinite(probe).all():
            raise OptionError(f"encode(texts) of {name} must return a finite vector for each text, not {probe!r:.60}.")
        projection = np.cos(np.outer(np.arange(1, probe.size + 1) ** 2, np.arange(1, _FINGERPRINT_SIZE + 1)))
        fingerprint = (_normalize_rows(probe) @ projection)[0].round(4).tolist()
        self.model = ModelRef(name, "", probe.size, fingerprint=tuple(fingerprint))

    def _encode_batch(self, texts: list[str], is_query: bool) -> tuple[F32, int]:
        encode = getattr(self._object, "encode_query" if is_query else "encode_document", self._object.encode)
        with self._lock:
            vectors = encode(texts)
        try:
            return np.asarray(vectors, np.float32), 0
        except (TypeError, ValueError) as error:
            raise OptionError(f"encode(texts) must return a matrix of numbers: {error}") from None


def _load_tokenizer(path: Path) -> tuple[Any, int]:
    """Return a tokenizer that neither pads nor truncates, and the id of its unknown token, or -1."""
    config = json.loads(path.read_bytes()) | {"padding": None, "truncation": None}
    tokenizer = import_extra("tokenizers").Tokenizer.from_str(json.dumps(config))
    # tokenizers 1 encodes only after compiling. Version 0 stays supported, since transformers requires it.
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    unknown_token = config["model"].get("unk_token")
    unknown_id = tokenizer.token_to_id(unknown_token) if unknown_token else config["model"].get("unk_id")
    return tokenizer, -1 if unknown_id is None else unknown_id


def _normalize_rows(vectors: F32) -> F32:
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.divide(vectors, norms, out=np.zeros_like(vectors), where=norms > 0)


def load_encoder(model: Any) -> Encoder:
    """`model` is a hub name, a directory, or an object with `encode`."""
    return _load_model(locate_model, model) if isinstance(model, str) else ObjectEncoder(model)


def load_recorded_encoder(recorded: ModelRef, model: Any = None) -> Encoder:
    """Return the encoder that produced an index's vectors. `model`, if given, must be equivalent to it."""
    if model is None and recorded.weights is None:
        raise OptionError(f"The index's vectors are from {recorded.name}. Pass that object as model=, from Python.")
    encoder = _load_model(locate_recorded_model, recorded) if model is None else load_encoder(model)
    if not encoder.model.is_equivalent(recorded):
        raise OptionError(
            f"The index's vectors are from {recorded.name}, and {encoder.model.name} is a different model or version. "
            "Pass the original as --model, or replace the vectors with `streamidx embed --model MODEL --overwrite`."
        )
    return encoder


def _load_model(locate: Callable[[Any], ModelFiles], model: str | ModelRef) -> Encoder:
    """All threads share one copy of a model, until its files change."""
    try:
        files = locate(model)
        with _load_lock:
            return _load_files(files, files.read_stat_signature())
    except StreamidxError:
        raise
    except Exception as error:  # tokenizers raises Exception itself.
        name = model if isinstance(model, str) else model.name
        raise InputError(f"Cannot load the model {name}: {error!r:.300}.") from error


@functools.lru_cache(maxsize=2)
def _load_files(files: ModelFiles, stat_signature: object) -> Encoder:
    return FileEncoder(files)
