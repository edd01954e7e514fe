"""A randomized SVD that streams the matrix A and holds only two dense matrices, each with a row for every term.

It is subspace iteration: a random basis Q is replaced by AᵀAQ and re-orthonormalized, once per pass. Where documents
are far fewer than terms, the passes refine a basis P of the document space with AAᵀ, which is cheaper to
orthonormalize, and Q is AᵀP. Every sum runs in a fixed order, so the result does not depend on the workers or the
budget.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from streamidx.decomposition.sparse_product import LANES, CompressedMatrix, add_product
from streamidx.errors import LimitError
from streamidx.execution.memory import format_memory_flag
from streamidx.kernels.alignment import allocate_aligned
from streamidx.kernels.types import F32, F64
from streamidx.options import MB, Decomposition
from streamidx.reader.shard_stream import ShardStream
from streamidx.storage.manifest import ShardRef

# Extra basis vectors, which speed up the convergence of the last requested components.
_OVERSAMPLING = 10
_MIN_PASSES, _MAX_PASSES = 5, 60
# Multiplications in about one second. A small index gets as many passes as fit in this budget.
_WORK_BUDGET = 1e9
# Those passes end once the components' estimated error is below this, which is near float32's rounding.
_TOLERANCE = 1e-6
# Dense matrix elements per task, sized for the CPU cache.
_TASK_VALUES = 1 << 18
_MAX_IN_FLIGHT = 8
# Parts of a sparse product. They have equal entry counts, but their times differ.
_TASKS_PER_WORKER = 2
# The tasks' temporary arrays, and the buffers of SciPy and BLAS.
_SCRATCH_BYTES = 40 * MB
# Square float64 matrices of the basis's width that are held at once: the tasks' results, and the eigensolver's work.
_SQUARE_MATRIX_COUNT = _MAX_IN_FLIGHT + 6
# Per term, beside the two matrices: the mean, a shard's sums, and the `indptr` of the CSC blocks in use.
_BYTES_PER_TERM = 32
# Eigenvalues below this fraction of the largest are float32 rounding noise.
_EPSILON = 1e-13
# The smallest Cholesky pivot that does not amplify that noise much.
_MIN_PIVOT = 1e-3


class Block(NamedTuple):
    csr: CompressedMatrix
    csc: CompressedMatrix


class SvdResult(NamedTuple):
    basis: F32  # a column for each component, by descending singular value, then the oversampled ones
    offset: F64  # the projected mean with --center, else zeros
    singular_values: F64
    variances: F64
    total_variance: float


class RandomizedSvd:
    def __init__(self, stream: ShardStream, options: Decomposition, caller_bytes: int) -> None:
        self._stream, self._options = stream, options
        self._document_count, self._term_count = stream.shape
        self.width = -(-(options.components + _OVERSAMPLING) // LANES) * LANES
        self._rows_per_block = max(shard.row_count for shard in stream.shards)
        self._plan_memory(caller_bytes)
        self._projected = allocate_aligned(self._rows_per_block, self.width)
        self._cached_blocks: list[Block] = []

    def _plan_memory(self, caller_bytes: int) -> None:
        stream = self._stream
        fixed_bytes = (
            caller_bytes
            + _SCRATCH_BYTES
            + 4 * self.width * (self._rows_per_block + 2 * _SQUARE_MATRIX_COUNT * self.width)
        )
        bytes_per_term = 8 * self.width + _BYTES_PER_TERM
        required_bytes, spare_bytes = (
            fixed_bytes + bytes_per_term * self._term_count,
            stream.available_bytes - fixed_bytes - stream.max_block_bytes,
        )
        if bytes_per_term * self._term_count > spare_bytes:
            max_features = spare_bytes // bytes_per_term // 1000 * 1000
            pruning_advice = (
                f"keep fewer terms with `streamidx reweigh {stream.reader.path} --max-features {max_features}`, "
            )
            raise LimitError(
                f"{self._options.components:,} components of {self._term_count:,} terms do not fit in the memory "
                f"budget. Pass {format_memory_flag(required_bytes + stream.max_block_bytes)}, "
                f"{pruning_advice * (max_features > 0)}or lower --components."
            )
        stream.reserve(required_bytes)
        cache_bytes = sum(_estimate_cache_memory(shard, self._term_count) for shard in stream.reader.manifest.shards)
        self._caches_blocks = cache_bytes + stream.max_block_bytes <= stream.available_bytes
        stream.reserve(cache_bytes * self._caches_blocks)

    def solve(self) -> SvdResult:
        options, document_count = self._options, self._document_count
        mean, total_scatter = self._compute_moments()
        center = mean.astype(np.float32) if options.center else None
        basis = self._find_basis(center)
        mean_projection = self._compute_weighted_sum(mean, basis)
        offset = mean_projection * options.center
        gram = np.zeros((self.width, self.width))
        for projected in self.iter_projections("Finding components", basis, offset):
            gram += self._compute_gram(projected)
        eigenvalues, rotation = (values[..., ::-1] for values in np.linalg.eigh(gram))
        # Components beyond the matrix's rank become zeros.
        is_significant = eigenvalues > _EPSILON * max(eigenvalues[0], _EPSILON * total_scatter, _EPSILON)
        eigenvalues, rotation = eigenvalues * is_significant, rotation * is_significant
        self._transform(basis, rotation)
        signs = self._normalize_signs(basis)
        scatter = np.maximum(eigenvalues - document_count * ((mean_projection - offset) @ rotation) ** 2, 0)
        # As in scikit-learn: PCA estimates a population's variance, and TruncatedSVD describes the sample.
        divisor = max(document_count - options.center, 1)
        return SvdResult(
            basis, offset @ rotation * signs, np.sqrt(abs(eigenvalues)), scatter / divisor, total_scatter / divisor
        )

    def iter_projections(self, stage: str, basis: F32, offset: F64) -> Iterator[F32]:
        """Yield each shard's rows projected onto `basis`, in a buffer that the next shard overwrites."""
        for block in self._iter_blocks(stage):
            projected = self._project(block, basis, offset)
            del block
            yield projected

    def map_row_slices(self, function: Callable[[slice], Any], row_count: int) -> Iterator[Any]:
        """Apply `function` in parallel to consecutive slices of `row_count` rows, and yield the results in order."""
        step = max(_TASK_VALUES // self.width, LANES)
        slices = [slice(i, i + step) for i in range(0, row_count, step)]
        return self._stream.map_in_order(function, slices, _MAX_IN_FLIGHT) if slices[1:] else map(function, slices)

    def _compute_moments(self) -> tuple[F64, float]:
        """Return the mean row, and the sum of the rows' squared distances from it."""
        sums, sum_of_squares = np.zeros(self._term_count), 0.0
        for block in self._iter_blocks("Reading"):
            indptr, _, weights = block.csc
            nonempty_columns = np.flatnonzero(np.diff(indptr))
            sums[nonempty_columns] += np.add.reduceat(weights, indptr[nonempty_columns], dtype=np.float64)
            sum_of_squares += float(np.einsum("i,i", weights, weights, dtype=np.float64))
            del block, indptr, _, weights
        mean = sums / self._document_count
        return mean, max(sum_of_squares - float(mean @ sums), 0.0)

    def _find_basis(self, center: F32 | None) -> F32:
        """Return an orthonormal basis of the term space that nearly spans the leading components."""
        # Two matrices with a row for every document then fit in the memory of one with a row for every term.
        if 2 * self._document_count <= self._term_count:
            basis = allocate_aligned(self._term_count, self.width)
            add_gram_product = functools.partial(self._add_document_product, basis, center)
            self._multiply_transposed(
                "Finding terms", self._iterate_subspace(self._document_count, add_gram_product), basis
            )
            self._orthonormalize(basis)
        else:
            basis = self._iterate_subspace(self._term_count, functools.partial(self._add_term_product, center))
        self._reorthonormalize(basis)
        return basis

    def _iterate_subspace(self, dimension: int, add_gram_product: Callable[[str, F32, F32], None]) -> F32:
        basis, product = allocate_aligned(dimension, self.width), allocate_aligned(dimension, self.width)

        def randomize(rows: slice) -> None:
            np.random.default_rng([self._options.seed, rows.start]).random(dtype=np.float32, out=basis[rows])
            basis[rows] -= 0.5

        self._apply_to_rows(randomize, dimension)
        passes, shift = self._options.passes or self._choose_pass_count(dimension), 0.0
        error = 1.0
        for pass_index in range(passes):
            self._apply_to_rows(lambda rows: np.multiply(basis[rows], -shift, out=product[rows]), dimension)  # noqa: B023
            add_gram_product(f"Pass {pass_index + 1} of {passes}", basis, product)
            singular_values = self._orthonormalize(product)
            basis, product = product, basis
            if not (pass_index and singular_values[-1]):
                shift = 0.0
                continue
            # Subtracting up to half of the smallest eigenvalue in the basis widens the spectral gap.
            shift = (shift + float(singular_values[-1])) / 2
            # A pass shrinks what the last component has of directions outside the basis by about this ratio.
            error *= singular_values[-1] / singular_values[self._options.components - 1]
            if error < _TOLERANCE and pass_index + 1 >= _MIN_PASSES and not self._options.passes:
                break
        return basis

    def _choose_pass_count(self, dimension: int) -> int:
        if dimension <= self.width:  # The basis spans the whole space.
            return _MIN_PASSES
        sparse_work = 2 * (self._stream.nonzero_count + self._term_count)
        work_per_pass = self.width * (sparse_work + self.width * (dimension // 8 + 2 * self.width))
        return int(np.clip(_WORK_BUDGET / work_per_pass, _MIN_PASSES, _MAX_PASSES))

    def _add_term_product(self, center: F32 | None, stage: str, basis: F32, out: F32) -> None:
        """`out += AᵀA @ basis`"""
        offset = self._project_center(center, basis)
        for block in self._iter_blocks(stage):
            self._multiply(block.csc, self._project(block, basis, offset), out)
            del block

    def _add_document_product(self, term_vectors: F32, center: F32 | None, stage: str, basis: F32, out: F32) -> None:
        """`out += AAᵀ @ basis`. It overwrites `term_vectors`."""
        self._multiply_transposed(f"{stage}, terms", basis, term_vectors)
        projections = self.iter_projections(stage, term_vectors, self._project_center(center, term_vectors))
        for projected, shard_rows in zip(projections, self._split_by_shard(out), strict=True):
            shard_rows += projected

    def _multiply_transposed(self, stage: str, document_vectors: F32, out: F32) -> None:
        """`out = Aᵀ @ document_vectors`"""
        self._apply_to_rows(lambda rows: out[rows].fill(0), len(out))
        shard_vectors = iter(self._split_by_shard(document_vectors))
        for block in self._iter_blocks(stage):
            self._multiply(block.csc, next(shard_vectors), out)
            del block

    def _split_by_shard(self, document_vectors: F32) -> list[F32]:
        return np.split(document_vectors, self._stream.reader.shard_offsets[1:-1])

    def _project_center(self, center: F32 | None, basis: F32) -> F64:
        return np.zeros(self.width) if center is None else self._compute_weighted_sum(center, basis)

    def _iter_blocks(self, stage: str) -> Iterator[Block]:
        if not self._caches_blocks:
            return self._stream.iter_blocks(stage, _make_block)
        if not self._cached_blocks:
            self._cached_blocks = list(self._stream.iter_blocks(stage, _make_block))
            return iter(self._cached_blocks)
        return self._stream.track_progress(stage, iter(self._cached_blocks))

    def _project(self, block: Block, basis: F32, offset: F64) -> F32:
        projected = self._projected[: len(block.csr.indptr) - 1]
        projected[:] = 0 - offset.astype(np.float32)
        self._multiply(block.csr, basis, projected)
        return projected

    def _multiply(self, sparse: CompressedMatrix, dense: F32, out: F32) -> None:
        split_points = np.linspace(0, len(sparse.indices), _TASKS_PER_WORKER * self._stream.workers + 1)[:-1].astype(
            np.int32
        )
        bounds = itertools.pairwise([*sparse.indptr.searchsorted(split_points).tolist(), len(out)])
        list(self._stream.map_in_order(lambda span: add_product(sparse, dense, out, *span), bounds, len(split_points)))

    def _apply_to_rows(self, function: Callable[[slice], Any], row_count: int) -> None:
        for _ in self.map_row_slices(function, row_count):
            pass

    def _compute_weighted_sum(self, weights: F32 | F64, dense: F32) -> Any:
        return sum(self.map_row_slices(lambda rows: weights[rows].astype(np.float64) @ dense[rows], len(dense)))

    def _compute_gram(self, dense: F32) -> Any:
        def compute_partial(rows: slice) -> F64:
            values = dense[rows].astype(np.float64)
            return values.T @ values

        return sum(self.map_row_slices(compute_partial, len(dense)))

    def _transform(self, dense: F32, matrix: F64) -> None:
        factor = np.ascontiguousarray(matrix, np.float32)
        self._apply_to_rows(lambda rows: np.copyto(dense[rows], dense[rows] @ factor), len(dense))

    def _orthonormalize(self, dense: F32) -> F64:
        """Return the first round's `_apply_cholesky_qr`. A second removes the errors of nearly parallel columns."""
        if not (singular_values := self._apply_cholesky_qr(dense))[-1]:
            self._apply_cholesky_qr(dense)
        return singular_values

    def _apply_cholesky_qr(self, dense: F32) -> F64:
        """Orthonormalize in place. Return the singular values, descending, or zeros if any is lost in rounding.

        The first columns take the dominant directions, so a small component keeps its precision beside a large one.
        """
        gram = self._compute_gram(dense)
        lengths = np.sqrt(gram.diagonal() + (gram.diagonal() == 0))
        lower = np.linalg.cholesky(gram / np.outer(lengths, lengths) + _EPSILON * self.width * np.eye(self.width))
        factor = np.linalg.inv(lower).T / lengths[:, None]
        self._transform(dense, factor)
        if lower.diagonal().min() <= _MIN_PIVOT:
            return np.zeros(self.width)
        return np.linalg.svd(lower.T * lengths, compute_uv=False)

    def _reorthonormalize(self, basis: F32) -> None:
        """Make a nearly orthonormal basis exactly so. Columns past the matrix's rank may become zeros."""
        eigenvalues, eigenvectors = np.linalg.eigh(self._compute_gram(basis))
        self._transform(basis, eigenvectors / np.sqrt(np.where(eigenvalues > _MIN_PIVOT, eigenvalues, np.inf)))

    def _normalize_signs(self, basis: F32) -> F64:
        """A component's sign is arbitrary. Like scikit-learn, choose the one that makes its largest weight positive."""
        highest = lowest = np.zeros(self.width, np.float32)
        for high, low in self.map_row_slices(lambda rows: (basis[rows].max(0), basis[rows].min(0)), len(basis)):
            highest, lowest = np.maximum(highest, high), np.minimum(lowest, low)
        signs = np.where(highest >= -lowest, 1, -1).astype(np.float32)
        self._apply_to_rows(lambda rows: np.multiply(basis[rows], signs, out=basis[rows]), len(basis))
        return signs.astype(np.float64)


def _estimate_cache_memory(shard: ShardRef, term_count: int) -> int:
    """Return the bytes of a shard's block in both CSR and CSC form."""
    return 8 * (shard.postings.posting_count + shard.nonzero_count) + 4 * (shard.postings.row_count + term_count)


def _make_block(matrix: Any) -> Block:
    return Block(*(CompressedMatrix(m.indptr, m.indices, m.data) for m in (matrix, matrix.tocsc())))
