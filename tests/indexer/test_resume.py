import logging
import os
import random
import re
import signal
import subprocess
import sys
import time

import pytest

import streamidx
from streamidx import StreamidxError, texts
from streamidx.indexer.chunks import InvertSplitTask
from tests.model import contents, random_texts, write_csv


def make_interrupting_callback(stage, fraction):
    def progress(update):
        if update.stage == stage and update.done >= fraction * (update.total or 0) and update.done:
            raise KeyboardInterrupt

    return progress


def interrupt_build(sources, path, stage, fraction=0.6, **options):
    with pytest.raises(KeyboardInterrupt):
        streamidx.build(sources, path, progress=make_interrupting_callback(stage, fraction), workers=1, **options)


@pytest.fixture
def source_path(tmp_path, shrink):
    shrink(chunk_bytes=200)
    (tmp_path / "in").mkdir()
    for name in "abd":
        write_csv(tmp_path / "in" / f"{name}.csv", random_texts(name, 20))
    return tmp_path / "in"


@pytest.fixture
def resume_build(source_path, caplog, monkeypatch):
    """Resumes the build, compares it with a fresh one, and returns the counts of reused and of read rows."""

    def run(**options):
        read, write_chunk = [], InvertSplitTask._write_chunk

        def record_batch(task, path, batch):
            read.append(len(batch.texts))
            return write_chunk(task, path, batch)

        with caplog.at_level(logging.INFO, "streamidx"), monkeypatch.context() as patch:
            patch.setattr(InvertSplitTask, "_write_chunk", record_batch)
            streamidx.build(source_path, source_path.parent / "index", **options)
        streamidx.build(source_path, source_path.parent / "fresh", **options)
        assert contents(source_path.parent / "index") == contents(source_path.parent / "fresh")
        kept = re.search(r"kept (\d+) rows", caplog.text)
        return int(kept[1]) if kept else 0, sum(read)

    return run


def test_finished_rows_are_not_read_again_even_with_other_running_options(source_path, resume_build, shrink):
    interrupt_build(source_path, source_path.parent / "index", "Counting")
    info = streamidx.info(source_path.parent / "index")
    with pytest.raises(StreamidxError, match=r"unfinished.*run the same"):
        streamidx.open(source_path.parent / "index")
    shrink(chunk_rows=7, chunk_bytes=300)
    kept, read = resume_build(memory="512MB", workers=2, on_error="skip")
    assert (info["complete"], info["documents"]) == (False, kept)
    assert 30 <= kept < 60 and kept + read == 60


@pytest.mark.parametrize("stage", ["Merging terms", "Weighing"])
@pytest.mark.parametrize("options", [{}, {"min_df": 2}])
def test_no_text_is_read_after_pass_1_even_for_another_weighting(source_path, resume_build, stage, options):
    interrupt_build(source_path, source_path.parent / "index", stage)
    assert resume_build(**options) == (60, 0)


@pytest.mark.parametrize("stage", ["Counting", "Merging terms", "Weighing"])
def test_only_a_changed_file_is_redone_though_its_size_and_time_are_the_same(source_path, resume_build, stage):
    interrupt_build(source_path, source_path.parent / "index", stage, fraction=1)
    status = (source_path / "b.csv").stat()
    (source_path / "b.csv").write_bytes((source_path / "b.csv").read_bytes().replace(b"w1", b"x1"))
    os.utime(source_path / "b.csv", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert resume_build() == (40, 20)


@pytest.mark.parametrize("options", [{}, {"min_df": 2}])
def test_packing_deletes_what_it_has_copied_and_resumes(source_path, resume_build, monkeypatch, options):
    monkeypatch.setattr("streamidx.indexer.store_compaction._SMALL_ROWS", 0)
    monkeypatch.setattr("streamidx.indexer.compound_files._SOME_FILES", 1)
    monkeypatch.setattr("streamidx.indexer.compound_files.MAX_COMPOUND_BYTES", 3000)
    monkeypatch.setattr("streamidx.indexer.compound_files._PACKED_KINDS", ("postings", "documents"))
    store_names, path = set(), source_path.parent / "index"

    def interrupt_packing(update):
        if update.stage == "Packing files" and not update.done:
            store_names.update(file.name for file in path.glob("*.documents"))
        make_interrupting_callback("Packing files", 0.5)(update)

    with pytest.raises(KeyboardInterrupt):
        streamidx.build(source_path, path, progress=interrupt_packing, workers=1)
    assert 0 < sum((path / name).exists() for name in store_names) < len(store_names)
    assert resume_build(**options) == (60, 0)


def test_files_may_be_added_and_removed_between_runs(source_path, resume_build, shrink):
    shrink(chunk_rows=45, shard_rows=45)
    interrupt_build(source_path, source_path.parent / "index", "Weighing")
    write_csv(source_path / "aa.csv", ["between two files of one chunk"])
    (source_path / "d.csv").unlink()
    assert sum(resume_build()) == 41


@pytest.mark.parametrize("stage", ["Counting", "Weighing"])
def test_a_file_that_changes_during_the_run_is_read_again(source_path, tmp_path, stage):
    changes = [lambda: write_csv(source_path / "a.csv", random_texts("changed", 20))]

    def change(update):
        if update.stage == stage and update.done and changes:
            changes.pop()()

    streamidx.build(source_path, tmp_path / "index", progress=change)
    streamidx.build(source_path, tmp_path / "fresh")
    assert not changes
    assert contents(tmp_path / "index") == contents(tmp_path / "fresh")


def test_other_analysis_restarts(source_path, resume_build):
    interrupt_build(source_path, source_path.parent / "index", "Weighing")
    assert resume_build(ngrams=(1, 2)) == (0, 60)


def test_an_iterable_never_resumes_onto_other_data(tmp_path, shrink):
    shrink()
    interrupt_build(texts(random_texts(1, 30)), tmp_path / "index", "Weighing")
    index = streamidx.build(texts(random_texts(2, 30)), tmp_path / "index")
    assert index.documents().read_all()["text"].to_pylist() == random_texts(2, 30)


def test_a_bad_row_keeps_the_chunks_before_it(source_path, resume_build):
    with (source_path / "d.csv").open("ab") as file:
        file.write(b"caf\xe9\r\n")
    with pytest.raises(StreamidxError, match="line 22"):
        streamidx.build(source_path, source_path.parent / "index")
    assert resume_build(on_error="replace")[0] > 40


@pytest.mark.parametrize("kind", ["postings", "terms", "map", "documents", "weights"])
@pytest.mark.parametrize("corruption", ["flip", "remove"])
def test_corrupt_intermediate_files_are_recomputed(source_path, resume_build, kind, corruption):
    interrupt_build(source_path, source_path.parent / "index", "Weighing", fraction=0.3)
    for file in (source_path.parent / "index").glob(f"*.{kind}"):
        content = file.read_bytes()
        file.unlink()
        if corruption == "flip":
            file.write_bytes(content[:70] + bytes([content[70] ^ 1]) + content[71:])
    assert sum(resume_build()) >= 60


def test_intermediate_files_are_deleted_as_shards_are_finished(source_path):
    interrupt_build(source_path, source_path.parent / "index", "Weighing", fraction=1)
    shards = streamidx.info(source_path.parent / "index")["shards"]
    assert len(list((source_path.parent / "index").glob("*.postings"))) == shards


SLOW_BUILD = """
import signal, sys, time
from streamidx import cli
from streamidx.execution import memory
from streamidx.execution.task_runner import TaskRunner
from streamidx.indexer import shards, vocabulary_merge
memory.MAX_ROWS, shards.MAX_ROWS, vocabulary_merge.FAN_IN = 10, 30, 5
execute = TaskRunner.execute
def execute_slowly(self, tasks):
    for finished in execute(self, tasks):
        print(flush=True)
        yield finished
        time.sleep(0.002)
TaskRunner.execute = execute_slowly
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
cli.run()
"""


def start_build(source, path, task_count):
    """Start a process that builds in small steps, and return it once `task_count` tasks have finished."""
    arguments = [sys.executable, "-c", SLOW_BUILD, "build", source, "-o", path]
    process = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    for _ in range(task_count):
        process.stdout.readline()
    return process


def test_a_dozen_real_kills_change_nothing(tmp_path):
    source, rng = write_csv(tmp_path / "a.csv", random_texts(5, 600, words=500)), random.Random(0)
    streamidx.build(source, tmp_path / "fresh")
    kills = builds = 0
    while kills < 12:
        path = tmp_path / f"killed{builds}"
        with start_build(source, path, rng.randint(1, 30)) as process:
            time.sleep(rng.random() / 100)
            process.kill()
        kills += process.returncode == -signal.SIGKILL
        if kills == 12 or (path / "manifest.json").exists():
            streamidx.build(source, path)
            assert contents(path) == contents(tmp_path / "fresh")
            builds += 1


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_says_how_to_resume_and_a_second_writer_is_refused(tmp_path, number, status):
    source = write_csv(tmp_path / "a.csv", random_texts(6, 5000))
    with start_build(source, tmp_path / "index", 10) as process:
        process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(StreamidxError, match="Another process"):
                streamidx.build(source, tmp_path / "index")
        finally:
            process.send_signal(number)
            process.send_signal(signal.SIGCONT)
        _, stderr = process.communicate()
    assert process.returncode == status
    assert "same command again" in stderr and "Traceback" not in stderr
    assert len(streamidx.build(source, tmp_path / "index")) == 5000


def test_a_mistyped_option_destroys_no_work(source_path, resume_build):
    interrupt_build(source_path, source_path.parent / "index", "Weighing")
    with pytest.raises(StreamidxError, match="txet"):
        streamidx.build(source_path, source_path.parent / "index", text_column="txet")
    assert resume_build() == (60, 0)


def test_a_wrong_source_destroys_no_work(source_path, resume_build, tmp_path):
    interrupt_build(source_path, source_path.parent / "index", "Weighing")
    (tmp_path / "bad.csv").write_text('id,text\n1,"oops\n2,x\n')
    with pytest.raises(StreamidxError, match="quote"):
        streamidx.build(tmp_path / "bad.csv", source_path.parent / "index")
    assert resume_build() == (60, 0)


def test_a_refused_reweigh_leaves_an_unfinished_append(source_path, tmp_path):
    index = streamidx.build(source_path / "a.csv", tmp_path / "index").path
    with pytest.raises(KeyboardInterrupt):
        streamidx.append(index, source_path, progress=make_interrupting_callback("Weighing", 0), workers=1)
    with pytest.raises(StreamidxError, match="prunes all"):
        streamidx.reweigh(index, min_df=999)
    assert streamidx.append(index, source_path).resumed == 40


def test_a_copy_without_the_empty_lock_file_resumes(source_path, resume_build):
    interrupt_build(source_path, source_path.parent / "index", "Weighing")
    (source_path.parent / "index" / "streamidx.lock").unlink()
    assert resume_build() == (60, 0)


def test_info_answers_from_the_first_progress_update(source_path):
    summaries = []
    streamidx.build(
        source_path,
        source_path.parent / "index",
        progress=lambda _: summaries.append(streamidx.info(source_path.parent / "index")),
    )
    assert [(info["complete"], info["documents"]) for info in (summaries[0], summaries[-1])] == [
        (False, 0),
        (False, 60),
    ]
