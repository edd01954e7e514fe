"""CSV and JSON Lines, stemming, Russian, Japanese and n-grams, each on at least 300 MB."""

import functools
from collections.abc import Iterator

from benchmarks import inputs
from benchmarks.harness import Bench, Case
from benchmarks.launcher import MB
from benchmarks.results import Check, Result, check_peak_memory, check_speedup, check_time_ratio

_NO_STORE_TEXT = "--no-store-text"
# 320 MB of passages.
_LINUX_SUBSET = "linux:320000"
# scikit-learn needs minutes for n-grams of all that. It slows as its vocabulary grows, so a sample favours it.
_SAMPLE_STEP = 8


def measure_file_format(name: str, bench: Bench, corpus: str) -> Iterator[Result]:
    yield (parquet := bench.measure_build(corpus, _NO_STORE_TEXT))
    source, index = inputs.get_layout(bench.corpora, corpus, name), bench.scratch / "index"
    result = bench.run_command(
        f"build {_NO_STORE_TEXT} from {source.suffix}", "build", source, "-o", index, _NO_STORE_TEXT, output_path=index
    )
    yield result.with_checks(check_time_ratio(result, parquet, "Parquet", 1.5), check_peak_memory(result))


def measure_stemming(bench: Bench, corpus: str) -> Iterator[Result]:
    yield (plain := bench.measure_build(corpus, _NO_STORE_TEXT))
    result = bench.measure_build(corpus, _NO_STORE_TEXT, "--stem", "en", "--stop-words", "en")
    yield result.with_checks(check_time_ratio(result, plain, "plain", 1.3), check_peak_memory(result))


def measure_russian(bench: Bench, corpus: str) -> Iterator[Result]:
    yield (tantivy := bench.measure_peer_build("tantivy", corpus))
    result = _measure_build_throughput(bench, corpus)
    yield result.with_checks(check_speedup(result, [tantivy], 1), check_peak_memory(result))


def measure_japanese(bench: Bench, corpus: str) -> Iterator[Result]:
    result, baseline = _measure_build_throughput(bench, corpus), _measure_build_throughput(bench, "russian")
    per_byte = Check("× Russian's time per byte", baseline.get_figure("MB/s") / result.get_figure("MB/s"), at_most=3)
    yield result.with_checks(per_byte, check_peak_memory(result))


def _measure_build_throughput(bench: Bench, corpus: str) -> Result:
    build_result, megabytes = bench.measure_build(corpus, _NO_STORE_TEXT), bench.corpora.count_text_bytes(corpus) / MB
    return build_result.replace(figures={"MB of text": megabytes, "MB/s": megabytes / build_result.seconds})


def measure_ngrams(
    flag: str, analyzer: str, ngram_range: tuple[int, int], bench: Bench, corpus: str
) -> Iterator[Result]:
    source = bench.corpora.get_path(corpus)
    peer = bench.run_job(
        f"fit {analyzer} {ngram_range}", "peers.scikit_learn:fit", source, analyzer, ngram_range, _SAMPLE_STEP
    ).unpack_output()
    yield peer
    result = bench.measure_build(corpus, _NO_STORE_TEXT, flag, "{}-{}".format(*ngram_range))
    yield result.with_checks(check_speedup(result, [peer], 8), check_peak_memory(result))


CASES = [
    Case("csv", ("linux",), functools.partial(measure_file_format, "all.csv")),
    Case("jsonl", ("linux",), functools.partial(measure_file_format, "all.jsonl")),
    Case("stemming", ("linux",), measure_stemming),
    Case("russian", ("russian",), measure_russian),
    Case("japanese", ("japanese",), measure_japanese),
    Case("word n-grams", (_LINUX_SUBSET,), functools.partial(measure_ngrams, "--ngrams", "word", (1, 2))),
    Case("character n-grams", (_LINUX_SUBSET,), functools.partial(measure_ngrams, "--char-ngrams", "char_wb", (3, 3))),
]
