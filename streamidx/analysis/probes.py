"""Probes: the tokens and characters of a corpus whose analysis depends on a library's version, with their results.

A version number does not tell whether a stemmer or Unicode changed for a given corpus. Analyzing its probes again does.
"""

import functools
import re
import unicodedata
from collections.abc import Iterable, Mapping

import numpy as np

from streamidx.analysis.characters import CharacterRules, find_substitute
from streamidx.analysis.code_points import find_non_ascii_code_points
from streamidx.analysis.token_filter import create_stemmer
from streamidx.iteration import group_by_size
from streamidx.kernels.strings import get_arrow_buffers
from streamidx.lazy import pa
from streamidx.options import Analysis

# Several times the words of a large dictionary. Beyond this, the probes that occur in the most chunks are kept.
MAX_PROBES = 1 << 18
_COLUMN_TYPES = {"input": "large_binary", "output": "large_binary", "is_character": "bool", "frequency": "int64"}
_COMPONENT_NAMES = {"unicode": "Unicode", "stemmer": "PyStemmer", "lemmatizer": "simplemma"}
# streamidx 0.1 recorded `Stemmer.version()`, which is this in releases that stem differently.
AMBIGUOUS_STEMMER_VERSION = "2.0.1"


def get_versions(options: Analysis) -> dict[str, str]:
    """The versions of everything outside streamidx that decides what the terms are."""
    versions = {"unicode": unicodedata.unidata_version}
    if options.stem:
        import importlib.metadata

        versions["stemmer"] = importlib.metadata.version("PyStemmer")
    if options.lemmatize:
        import simplemma

        versions["lemmatizer"] = simplemma.__version__
    return versions


def format_versions(versions: Mapping[str, str], others: Mapping[str, str]) -> str:
    """Name the components of `versions` that differ from `others`."""
    return " and ".join(
        f"{_COMPONENT_NAMES[component]} {version}"
        + " (as 2.2 and 3.0 report themselves)" * ((component, version) == ("stemmer", AMBIGUOUS_STEMMER_VERSION))
        for component, version in versions.items()
        if others.get(component) != version or versions == others
    )


def make_stem_probes(tokens: "pa.Array", stems: "pa.Array") -> "pa.Table":
    return _make_table(tokens.view(pa.large_binary()), stems.view(pa.large_binary()), is_character=False)


def make_character_probes(texts: "pa.Array", options: Analysis) -> "pa.Table | None":
    """Unicode's stability policy fixes how old characters fold, so only those that version 3.2 lacks are probes.

    So are those that depend on `analysis_version`, which lets `merge` join indexes of two versions.
    """
    characters = list(filter(_is_version_dependent, map(chr, find_non_ascii_code_points(get_arrow_buffers(texts)[1]))))
    if not characters:
        return None
    outputs = [_describe_character(character, options) for character in characters]
    return _make_table(pa.array(characters, pa.large_binary()), pa.array(outputs, pa.large_binary()), is_character=True)


def merge_probes(tables: "Iterable[pa.Table]") -> "pa.Table":
    """Return at most MAX_PROBES distinct probes, with their frequencies summed. It reads that many at a time."""
    merged: list[pa.Table] = []
    for group in group_by_size(tables, len, MAX_PROBES):
        merged += group
        merged = [_truncate(_sum_duplicates(pa.concat_tables(merged)) if len(merged) > 1 else merged[0])]
    return merged[0] if merged else pa.schema(_COLUMN_TYPES).empty_table()


def find_mismatch(probes: "pa.Table", options: Analysis) -> str | None:
    """Analyze the probes again, and describe the first that gives another result."""
    stemmer = create_stemmer(options, CharacterRules.from_options(options))
    for batch in probes.to_batches(4096):
        for source, expected, is_character, _ in zip(*batch.to_pydict().values(), strict=True):
            if is_character and _describe_character(source.decode(), options) != expected:
                return f"the character U+{ord(source.decode()):04X} gives other tokens"
            if not is_character and stemmer and (actual := stemmer.stem_words([source])[0]) != expected:
                return f"{source.decode()!r} gives {actual.decode()!r}, not {expected.decode()!r}"
    return None


def encode_probes(probes: "pa.Table") -> memoryview:
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(sink, pa.schema(_COLUMN_TYPES), options=options) as stream:
        stream.write_table(probes.combine_chunks())
    return memoryview(sink.getvalue())


def decode_probes(content: bytes | memoryview) -> "pa.Table":
    return pa.ipc.open_stream(pa.py_buffer(content), options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


def _make_table(inputs: "pa.Array", outputs: "pa.Array", is_character: bool) -> "pa.Table":
    columns = [inputs, outputs, np.full(len(inputs), is_character), np.ones(len(inputs), np.int64)]
    return pa.table(columns, schema=pa.schema(_COLUMN_TYPES))


@functools.lru_cache(maxsize=1 << 14)
def _is_version_dependent(character: str) -> bool:
    return unicodedata.ucd_3_2_0.category(character) == "Cn" or find_substitute(character) != character


def _describe_character(character: str, options: Analysis) -> bytes:
    """Return all that the tokenizer knows of a character. A new emoji gives the same as an unassigned code point."""
    rules = CharacterRules.from_options(options)
    if options.token_pattern is None:
        fragments = rules.fold_cluster(character)
        text = "".join(fragment.text + "\0" * fragment.unspaced for fragment in fragments)
    else:
        text = re.sub(r"(\d)|\w", lambda match: match[0] + ("\1" if match[1] else "\2"), rules.fold(character))
    return f"{rules.is_attaching(character):d}{text}".encode()


def _sum_duplicates(probes: "pa.Table") -> "pa.Table":
    # The tables' own methods import pyarrow.compute, which takes longer than merging a typical corpus's probes.
    from pyarrow._compute import call_function

    codes = call_function("dictionary_encode", [probes["input"].combine_chunks()]).indices.to_numpy()
    keys = 2 * codes.astype(np.int64) + probes["is_character"].to_numpy()
    key_rows = np.full(keys.max(initial=0) + 1, -1)
    key_rows[keys] = np.arange(len(keys))
    frequencies = np.bincount(keys, probes["frequency"].to_numpy()).astype(np.int64)
    distinct = call_function("take", [probes, pa.array(key_rows[key_rows >= 0])])
    return distinct.set_column(3, "frequency", pa.array(frequencies[key_rows >= 0]))


def _truncate(probes: "pa.Table") -> "pa.Table":
    """Keep characters first, and of equally frequent tokens the shortest, which are likelier to be words."""
    if len(probes) <= MAX_PROBES:
        return probes
    lengths = np.diff(get_arrow_buffers(probes["input"].combine_chunks())[0])
    order = np.lexsort((lengths, -probes["frequency"].to_numpy(), ~probes["is_character"].to_numpy()))
    return probes.take(order[:MAX_PROBES])
