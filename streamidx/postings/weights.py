"""The weights file: the part of a shard that depends on the rest of the index, and is rewritten when idf changes."""

import math
from typing import Annotated, NamedTuple

import numpy as np

from streamidx.kernels.jit import inline, kernel
from streamidx.kernels.types import F32, F64, I16, U32, int64
from streamidx.postings.gamma import GammaCodes
from streamidx.postings.term_ids import TERM_ID_WAITS, TermIds, locate_term_ids, try_find_ordinal, view_term_ids
from streamidx.storage.array_file import MappedFile
from streamidx.storage.checksums import BlockVerifier, verify
from streamidx.storage.directory import Directory
from streamidx.storage.files import FileRef

# Rounding to float32 is off by at most 2**-24 of the value. Keeping that to 2**-38 makes a document's cosine with
# itself round to exactly 1.
_REMAINDER_UNIT = 2.0**-38


class Bounds(NamedTuple):
    """For each long list, what bounds its rows' scores. The floats are rounded to the nearest."""

    max_cosine_impact: Annotated[F32, "cosine"]  # unscaled tf times the row's inverse norm
    # These two bound BM25 for any k1 and b.
    max_count: Annotated[U32, "highest_count"]
    min_length_per_tf: Annotated[F32, "spread"]


class Norms(NamedTuple):
    # 1 over the L2 norm of each row's unscaled tf times idf, or 0. `get_exact_inverse_norm` adds the remainder.
    inverse_norms: F32
    norm_remainders: I16
    bounds: Bounds


class Weights(NamedTuple):
    """What a search reads: the term ids, and then the fields of `Norms`."""

    term_ids: TermIds
    inverse_norms: F32
    norm_remainders: I16
    bounds: Bounds


def invert_norms(squared_norms: F64) -> tuple[F32, I16]:
    """Return the `inverse_norms` and the `norm_remainders`."""
    inverse_norms, remainders = np.empty(len(squared_norms), np.float32), np.empty(len(squared_norms), np.int16)
    _invert_norms(squared_norms, inverse_norms, remainders)
    return inverse_norms, remainders


@kernel
def _invert_norms(squared_norms: F64, inverse_norms: F32, remainders: I16) -> None:
    for row in range(len(squared_norms)):
        exact = 1 / math.sqrt(squared_norms[row]) if squared_norms[row] > 0 else 0.0
        inverse_norms[row] = rounded = np.float32(exact)
        remainders[row] = np.rint((exact - rounded) / rounded / _REMAINDER_UNIT) if exact > 0 else 0.0


def write_weights(directory: Directory, weights: Weights, df: GammaCodes) -> FileRef:
    """`df` is that of each list's term. With it, the next write need not look every term up in the vocabulary."""
    arrays = {
        "term_ids.block_bases": weights.term_ids.block_bases,
        "term_ids.gaps": weights.term_ids.gaps,
        "weights.scale_remainders": weights.norm_remainders,
        "weights.scales": weights.inverse_norms,
        "weights.bounds": weights.bounds,
        "df": df,
    }
    return directory.write_arrays("weights", arrays)


def view_df(file: MappedFile) -> GammaCodes:
    return file.view_record("df", GammaCodes)


def view_weights(file: MappedFile) -> Weights:
    norms = file.view("weights.scales"), file.view("weights.scale_remainders")
    return Weights(view_term_ids(file), *norms, file.view_record("weights.bounds", Bounds))


def locate_weights(file: MappedFile) -> Weights:
    """Like `view_weights`, for a RecordTable."""
    norms = file.locate("weights.scales"), file.locate("weights.scale_remainders")
    return Weights(locate_term_ids(file), *norms, file.locate_record("weights.bounds", Bounds))


@inline
def find_ordinal(verifier: BlockVerifier, term_ids: TermIds, term_id: int) -> int:
    """Return the ordinal of a term's posting list, or -1 if the shard does not contain the term."""
    return try_find_ordinal(verifier, term_ids, term_id, int64(TERM_ID_WAITS))


@inline
def get_exact_inverse_norm(verifier: BlockVerifier, weights: Weights, row: int) -> float:
    """The inverse norms must be verified. Only hits need a remainder, so that is verified here."""
    verify(verifier, weights.norm_remainders, int64(row), int64(row) + 1)
    return np.float64(weights.inverse_norms[row]) * (1 + weights.norm_remainders[row] * _REMAINDER_UNIT)
