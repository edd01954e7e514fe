"""The manifest: what an index consists of. Replacing it is the one commit point."""

import math
from pathlib import Path
from typing import Any

import msgspec
import xxhash
from msgspec import field

from streamidx.errors import NewerFormatError, StorageError
from streamidx.storage.files import FORMAT_VERSION, FileRef, Record, iter_file_refs, make_corruption_error, replace_file

MANIFEST = "manifest.json"
# Unrelated models are about 2.8 apart. Rounding, as in half precision, moves one by less than this.
_FINGERPRINT_TOLERANCE = 0.02

# Format 1 stored several text columns as one text. Its positions have one column, named by joining their names.
JOINED_COLUMN_SEPARATOR = " + "


class TermsRef(Record, frozen=True, omit_defaults=True):
    """One file of a sorted run of terms."""

    file: FileRef = field(name="file")
    term_count: int = field(name="terms")
    max_group_bytes: int = field(name="widest_group")  # decoded; bounds the memory for reading any one term
    first_term: bytes | None = field(name="first_term", default=None)  # None if it must be read from the file


class VocabularyRef(Record, frozen=True):
    parts: tuple[TermsRef, ...] = field(name="parts")
    columns: FileRef | None = field(name="columns")  # None where no term is pruned
    column_count: int = field(name="kept_terms")


class PostingsRef(Record, frozen=True):
    file: FileRef = field(name="file")
    row_count: int = field(name="rows")
    term_count: int = field(name="terms")
    posting_count: int = field(name="entries")
    total_length: int = field(name="total_length")
    empty_row_count: int = field(name="empty_rows")


class PositionsRef(Record, frozen=True):
    file: FileRef = field(name="file")
    position_count: int = field(name="positions")
    column_names: tuple[str, ...] = field(name="text_columns")


class ShardRef(Record, frozen=True, omit_defaults=True):
    postings: PostingsRef = field(name="postings")
    weights: FileRef = field(name="weights")
    nonzero_count: int = field(name="nonzeros")
    positions: PositionsRef | None = field(name="positions", default=None)


class ModelRef(Record, frozen=True, omit_defaults=True):
    """The identity of an embedding model."""

    name: str = field(name="name")
    digest: str = field(name="digest")  # of its weights, tokenizer and settings; empty for a Python object
    dimensions: int = field(name="dimensions")
    revision: str | None = field(name="revision", default=None)  # the commit of a hub model
    weights: str | None = field(name="weights", default=None)  # the file that was loaded; None for an object
    fingerprint: tuple[float, ...] = field(name="fingerprint", default=())  # projections of an object's probe vector

    def is_equivalent(self, other: "ModelRef") -> bool:
        """Whether their vectors are comparable, wherever the two models were loaded from."""
        is_same_kind = (self.digest, self.dimensions) == (other.digest, other.dimensions)
        return is_same_kind and math.dist(self.fingerprint, other.fingerprint) <= _FINGERPRINT_TOLERANCE


class VectorsRef(Record, frozen=True):
    file: FileRef = field(name="file")
    model: ModelRef = field(name="model")


class StoreRef(Record, frozen=True, omit_defaults=True):
    file: FileRef = field(name="file")
    row_count: int = field(name="rows")
    first_id: int | None = field(name="first_id")  # added to the stored record numbers; None where ids are given
    has_text: bool = field(name="has_text")
    text_columns: tuple[str, ...] = field(name="text_columns", default=())  # empty if unknown, as in format 1
    has_passages: bool = field(name="has_passages", default=False)  # its stored ids are those of their documents
    vectors: VectorsRef | None = field(name="vectors", default=None)  # one for each row


class Manifest(Record, frozen=True, omit_defaults=True):
    reading: dict[str, Any] = field(name="reading")
    analysis: dict[str, Any] = field(name="analysis")
    weighting: dict[str, Any] = field(name="weighting")
    versions: dict[str, str] = field(name="versions")
    vocabulary: VocabularyRef = field(name="vocabulary")
    shards: tuple[ShardRef, ...] = field(name="shards")
    stores: tuple[StoreRef, ...] = field(name="stores")
    fields: bytes = field(name="fields")  # the kept columns, as an Arrow schema message
    next_id: int = field(name="next_id")  # the records ever read, so that no automatic id is used twice
    sources: FileRef = field(name="sources")
    skipped: FileRef | None = field(name="skipped")
    skipped_row_count: int = field(name="skipped_rows")
    origin: str | None = field(name="origin")  # a digest of what `build` or `merge` was given, until the rows change
    probes: tuple[FileRef, ...] | None = field(name="probes", default=None)  # at most one; None if unknown
    # The rows whose id an earlier row has too, or None if unknown.
    repeated_id_count: int | None = field(name="repeated_ids", default=None)

    @property
    def format_version(self) -> int:
        """The version of its oldest file. Every write that changes rows or weights converts them all."""
        files = iter_file_refs([self.vocabulary, self.shards, self.stores])
        return min((file.format_version for file in files), default=FORMAT_VERSION)

    @property
    def options(self) -> dict[str, Any]:
        return self.reading | self.analysis | self.weighting

    @property
    def document_count(self) -> int:
        return sum(shard.postings.row_count for shard in self.shards)


class _Envelope(Record, frozen=True):
    """The same in every format version."""

    format: str = field(name="format")
    format_version: int = field(name="format_version")
    checksum: str = field(name="checksum")
    index: msgspec.Raw = field(name="index")


def compute_digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(value))


def read_manifest(directory: Path) -> Manifest | None:
    path = directory / MANIFEST
    try:
        content = path.read_bytes()
        envelope = msgspec.json.decode(content, type=_Envelope)
        if envelope.format_version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{directory} has format version {envelope.format_version}, and this streamidx reads up to "
                f"{FORMAT_VERSION}. Upgrade streamidx to open this newer index."
            )
        if content != _encode_envelope(envelope.index, envelope.format_version):
            raise make_corruption_error(path, "it does not match its checksum")
        return msgspec.json.decode(envelope.index, type=Manifest)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise make_corruption_error(path, f"it is not a manifest ({error})") from None


def write_manifest(directory: Path, manifest: Manifest) -> None:
    replace_file(directory / MANIFEST, _encode_envelope(msgspec.Raw(msgspec.json.encode(manifest)), FORMAT_VERSION))


def _encode_envelope(index: msgspec.Raw, format_version: int) -> bytes:
    return msgspec.json.encode(_Envelope("streamidx", format_version, compute_digest(index), index))
