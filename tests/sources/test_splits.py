import gzip
import json
import os
import random
import time

import pytest

from streamidx.errors import InputChangedError, InputError
from streamidx.options import Reading
from streamidx.sources import (
    compute_fingerprints,
    discover_sources,
    fingerprints,
    get_trusted_signature,
    iter_splits,
    texts,
)
from tests.sources.reading import DEFAULT_LIMITS, make_limits, read

# Every seventh row has no id, and is skipped.
ROWS = [("" if n % 7 == 3 else str(n), f"word {n}\n" * (n % 5)) for n in range(200)]
CSV = "Title\nid,text\n" + "".join(f'{id},"{text}"\n\n' for id, text in ROWS)
FILES = {
    "a.csv": CSV,
    "a.csv.gz": gzip.compress(CSV.encode()),
    "a.jsonl": "".join(json.dumps({"id": id, "text": text}) + "\n" for id, text in ROWS),
    "a.json": json.dumps([{"id": id, "text": text} for id, text in ROWS], indent=1),
    "a.parquet": {"id": [id for id, _ in ROWS], "text": [text for _, text in ROWS]},
}


def map_tasks(function, tasks):
    return list(map(function, tasks))


def compute_fingerprint(path):
    return compute_fingerprints(discover_sources(path, Reading(), None), {}, map_tasks)[0]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("seed", range(4))
def test_a_resumed_read_fills_exactly_the_gaps(write, name, seed):
    rng = random.Random(seed)
    path = write(name, FILES[name], row_group_size=rng.choice([30, 200]))
    first = read(path, make_limits(batch_rows=rng.randint(2, 20)), on_error="skip")
    kept = [batch for batch in first.batches if rng.random() < 0.5]
    done = [span for batch in kept for span in batch.spans]
    rest = read(path, make_limits(batch_bytes=rng.randint(20, 2000)), done, on_error="skip")
    resumed = first._replace(batches=sorted(kept + rest.batches, key=lambda batch: batch.spans))
    assert list(zip(resumed.ids, resumed.texts, strict=True)) == [row for row in ROWS if row[0]]
    assert resumed.skipped == first.skipped


def test_a_finished_source_is_not_opened(write):
    path = write("a.csv", "text\nowl\n")
    sources, done = discover_sources(path, Reading(), None), {0: read(path).spans}
    path.unlink()
    assert list(iter_splits(sources, done, Reading(), DEFAULT_LIMITS)) == []


def test_rows_before_a_bad_one_are_delivered(write):
    path = write("a.csv", b"text\n" + b"owl\n" * 1000 + b"\xff\n")
    *good, bad = iter_splits(discover_sources(path, Reading(), None), {}, Reading(), make_limits(batch_bytes=400))
    assert sum(len(batch.texts) for split in good for batch in split.read()) >= 900
    with pytest.raises(InputError, match="line 1002"):
        list(bad.read())


@pytest.mark.parametrize(("suffix", "content"), [("txt", "owl"), ("csv", "text\nowl"), ("parquet", {"text": ["owl"]})])
def test_small_files_share_a_batch(write, tmp_path, suffix, content):
    for number in range(50):
        write(f"{number}.{suffix}", content)
    (batch,) = read(tmp_path).batches
    assert [span.source for span in batch.spans] == batch.record_numbers.tolist() == list(range(50))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("change", ["overwrite", "delete"])
def test_a_change_is_reported_in_place_of_what_it_breaks(write, name, change):
    path = write(name, FILES[name])
    sources, status = discover_sources([path, path], Reading(), None), path.stat()
    splits = list(iter_splits(sources, {}, Reading(), DEFAULT_LIMITS))
    time.sleep(0.02)
    path.write_bytes(b"\xff" * status.st_size)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    if change == "delete":
        path.unlink()
    with pytest.raises(InputChangedError):
        list(splits[0].read())
    with pytest.raises(InputChangedError):
        compute_fingerprints(sources, {}, map_tasks)


def test_a_fingerprint_follows_the_content_alone(write, monkeypatch):
    monkeypatch.setattr(fingerprints, "SEGMENT_BYTES", 10)
    paths = [write(f"{n}.txt", text) for n, text in enumerate(["a" * 25, "", "a" * 25, "a" * 24 + "b"])]
    found = compute_fingerprints(discover_sources([*paths, texts([])], Reading(), None), {}, map_tasks)
    assert found == [*map(compute_fingerprint, paths), None]
    assert found[0] == found[2]
    assert len(set(found)) == 4


def test_a_cached_signature_saves_the_read(write):
    (source,) = discover_sources(write("a.txt", "owl"), Reading(), None)
    assert compute_fingerprints([source], {source.stat_signature: "known"}, map_tasks) == ["known"]


def test_a_stat_signature_is_trusted_only_after_the_timestamp_resolution(write, monkeypatch):
    path = write("a.txt", "owl")
    for age_ns, is_trusted in ((1000, False), (3 * 10**9, True)):
        monkeypatch.setattr(time, "time_ns", lambda age_ns=age_ns: path.stat().st_ctime_ns + age_ns)
        (source,) = discover_sources(path, Reading(), None)
        assert get_trusted_signature(source) == (source.stat_signature if is_trusted else None)


@pytest.mark.parametrize("batch_rows", [7, 1000])
def test_documents_that_are_read_together_keep_their_own_ids_partitions_and_errors(write, tmp_path, batch_rows):
    contents = {
        f"year={2020 + i // 150}/{i:03}.txt": b"word " * (i % 5) * (20_000 if i == 9 else 1) for i in range(300)
    }
    invalid = ["year=2020/003.txt", "year=2020/140.txt", "year=2021/299.txt"]
    for name, content in (contents | dict.fromkeys(invalid, b"\xff")).items():
        write(name, content)
    sources, limits = [tmp_path / "**" / "*.txt"], make_limits(batch_rows=batch_rows)
    result = read(sources, limits, keep=("year",), on_error="skip")
    expected = {str(tmp_path / name): content.decode() for name, content in contents.items() if name not in invalid}
    assert list(zip(result.ids, result.texts, strict=True)) == list(expected.items())
    assert result.field("year") == [2020] * 148 + [2021] * 149
    assert [skipped.location for skipped in result.skipped] == [str(tmp_path / name) for name in invalid]
    assert [span.source for span in result.spans if not span.rows] == [3, 140, 299]
    with pytest.raises(InputError, match=r"003\.txt: 'text' is not valid UTF-8"):
        read(sources, limits)
