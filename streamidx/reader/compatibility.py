"""Checks that the installed stemmer, lemmatizer and Unicode tables still give the terms that an index has."""

from collections.abc import Iterable, Mapping

import numpy as np

from streamidx.analysis import Analyzer, get_versions
from streamidx.analysis.probes import AMBIGUOUS_STEMMER_VERSION, decode_probes, find_mismatch, format_versions
from streamidx.docstore.reader import DocumentReader
from streamidx.errors import StorageError
from streamidx.kernels.types import I64
from streamidx.messages import get_logger
from streamidx.options import MB, Analysis
from streamidx.reader.index_reader import IndexReader
from streamidx.storage.directory import Directory
from streamidx.storage.files import FileRef

log = get_logger(__name__)

# For the analyzer's tables while stored text is analyzed again.
RECOUNTING_BYTES = 48 * MB
# More than any document needs. Each has been indexed once already, so none may be refused.
_BYTES_PER_TEXT_BYTE = 256


class AnalysisMismatchError(StorageError):
    """The installed libraries analyze the indexed text differently from those that indexed it."""


def verify_index(reader: IndexReader, analysis: Analysis | None = None, *, is_write: bool = False) -> dict[str, str]:
    """Raise unless `analysis`, by default the index's own, gives the index's terms. Return the versions to record.

    Nothing is read while the versions are the recorded ones. Otherwise the probes decide, or else the stored text.
    """
    manifest, analysis = reader.manifest, analysis or reader.analysis
    recorded, installed = manifest.versions, get_versions(analysis)
    has_same_rules = analysis.analysis_version == reader.analysis.analysis_version
    has_text = all(store.has_text for store in manifest.stores)
    # Equal numbers from `Stemmer.version()` suffice, unless they are ambiguous and the text can do better.
    if manifest.probes is None and has_same_rules and recorded == _get_format_1_versions(analysis):
        if recorded.get("stemmer") != AMBIGUOUS_STEMMER_VERSION:
            return installed
        if not has_text:
            return recorded
    elif has_same_rules and recorded == installed:
        return installed

    if manifest.probes is not None:
        mismatch = find_probe_mismatch(reader.directory, manifest.probes, analysis)
    elif has_text:
        log.info(
            "Checking the stored text under %s; `streamidx upgrade` saves the result.",
            format_versions(installed, recorded),
        )
        mismatch = _find_text_mismatch(reader, analysis)
    elif is_write and (not has_same_rules or _has_other_stemmer(recorded, analysis)):
        mismatch = "its text is not stored, so that its terms cannot be checked"
    else:
        _warn_unchecked(str(reader.path), recorded, installed)
        return recorded
    if mismatch and not has_same_rules:
        raise AnalysisMismatchError(
            f"{reader.path} has analysis version {reader.analysis.analysis_version}, and under version "
            f"{analysis.analysis_version} {mismatch}. Build the older index again."
        )
    if mismatch:
        raise _make_mismatch_error(str(reader.path), recorded, installed, mismatch)
    return installed


def verify_copy(
    name: str, analysis: Analysis, recorded: Mapping[str, str], probes: Iterable[FileRef] | None, directory: Directory
) -> None:
    """Like `verify_index`, for a vocabulary that was copied out of an index without its text."""
    if recorded == (installed := get_versions(analysis)):
        return
    if probes is not None:
        if mismatch := find_probe_mismatch(directory, probes, analysis):
            raise _make_mismatch_error(name, recorded, installed, mismatch)
    elif recorded != _get_format_1_versions(analysis):
        _warn_unchecked(name, recorded, installed)


def _get_format_1_versions(analysis: Analysis) -> dict[str, str]:
    """What streamidx 0.1 would record with the installed libraries."""
    if not analysis.stem:
        return get_versions(analysis)
    import Stemmer

    return get_versions(analysis) | {"stemmer": Stemmer.version()}


def _has_other_stemmer(recorded: Mapping[str, str], analysis: Analysis) -> bool:
    candidates = get_versions(analysis), _get_format_1_versions(analysis)
    return all({**recorded, "unicode": versions["unicode"]} != versions for versions in candidates)


def find_probe_mismatch(directory: Directory, probes: Iterable[FileRef], analysis: Analysis) -> str | None:
    mismatches = (find_mismatch(decode_probes(directory.read_bytes(file)), analysis) for file in probes)
    return next(filter(None, mismatches), None)


def compute_recounting_limit(documents: DocumentReader, rows: I64) -> int:
    """Return the `memory` for `Analyzer.count` on the stored text of `rows`."""
    return RECOUNTING_BYTES + _BYTES_PER_TEXT_BYTE * int(documents.read_text_lengths(rows).max())


def _find_text_mismatch(reader: IndexReader, analysis: Analysis) -> str | None:
    """Analyze all stored text, and compare its document frequencies with the vocabulary's by a checksum."""
    analyzer, documents, checksum = Analyzer(analysis), reader.documents, 0
    for rows in documents.iter_store_rows():
        for counts in analyzer.count(documents.read_texts(rows), compute_recounting_limit(documents, rows)):
            term_ids = reader.vocabulary.scan_find(counts.terms).term_ids
            if len(missing := np.flatnonzero(term_ids < 0)):
                return f"its text gives the term {counts.terms.to_arrow()[missing[0]].as_py()!r:.60}, which it lacks"
            checksum += _hash_frequencies(term_ids, np.bincount(counts.entry_terms))
    first_id = 0
    for batch in reader.vocabulary.iter_terms():
        checksum -= _hash_frequencies(np.arange(first_id, first_id + len(batch.df)), batch.df)
        first_id += len(batch.df)
    return "its text gives other document frequencies" if checksum % 2**64 else None


def _hash_frequencies(term_ids: I64, df: I64) -> int:
    """Return a sum that is linear in `df`, modulo 2**64, so that the sums of parts add up."""
    hashes = (term_ids.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return int(((hashes ^ hashes >> np.uint64(29)) * df.astype(np.uint64)).sum())


def _make_mismatch_error(
    name: str, recorded: Mapping[str, str], installed: Mapping[str, str], mismatch: str
) -> AnalysisMismatchError:
    return AnalysisMismatchError(
        f"{name} was built with {format_versions(recorded, installed)}, but {format_versions(installed, recorded)} is "
        f"installed, and {mismatch}. Install the version that built it (Unicode's comes with Python), or build the "
        "index again with --overwrite."
    )


def _warn_unchecked(name: str, recorded: Mapping[str, str], installed: Mapping[str, str]) -> None:
    log.warning(
        "%s was built with %s, but %s is installed, and without its text its terms cannot be checked. Some words may "
        "not be found until the index is built again.",
        name,
        format_versions(recorded, installed),
        format_versions(installed, recorded),
    )
