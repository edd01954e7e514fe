import errno

import pytest

from streamidx.errors import OptionError, StorageError
from streamidx.storage.outputs import parse_output_path, stage_output_directory, stage_output_file


def list_files(directory):
    return {str(p.relative_to(directory)): p.is_file() and p.read_text() for p in directory.rglob("*")}


def write(path, content, overwrite=False):
    with stage_output_file(path, overwrite, ["companion"]) as staged:
        assert not path.exists() or overwrite
        for name in (staged.name, "companion", "scratch"):
            staged.with_name(name).write_text(content)


def test_files_appear_together_and_are_replaced_only_on_request(tmp_path):
    write(tmp_path / "out", "first")
    with pytest.raises(StorageError, match=r"out exists.*overwrite=True"):
        write(tmp_path / "out", "second")
    with pytest.raises(StorageError, match="companion exists"):
        write(tmp_path / "other", "second")
    assert list_files(tmp_path) == {"out": "first", "companion": "first"}
    write(tmp_path / "out", "third", overwrite=True)
    assert list_files(tmp_path) == {"out": "third", "companion": "third"}


@pytest.mark.parametrize("name", ["old", "new/directories/out"])
@pytest.mark.parametrize(
    ("failure", "seen"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "full"), StorageError)]
)
def test_a_failure_leaves_everything_as_it_was(tmp_path, name, failure, seen):
    (tmp_path / "old").write_text("kept")
    with pytest.raises(seen), stage_output_file(tmp_path / name, True) as staged:
        staged.write_text("half")
        raise failure
    assert list_files(tmp_path) == {"old": "kept"}


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    with pytest.raises(StorageError, match="exists"), stage_output_file(tmp_path / "out", False) as staged:
        staged.write_text("staged")
        (tmp_path / "out").write_text("existing")
    assert list_files(tmp_path) == {"out": "existing"}


def test_the_next_run_clears_what_a_killed_one_left_but_not_a_running_one(tmp_path):
    with stage_output_file(tmp_path / "out", False) as staged:
        staged.write_text("first")
        with pytest.raises(StorageError, match="Another process"):
            write(tmp_path / "out", "second")
    staged.parent.mkdir()
    staged.write_text("half")
    write(tmp_path / "out", "third", overwrite=True)
    assert list_files(tmp_path) == {"out": "third", "companion": "third"}


def test_overwriting_a_directory_keeps_the_files_of_the_user(tmp_path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "result").write_text("old")
    with stage_output_directory(tmp_path, ["result"], True) as staging:
        (staging / "result").write_text("new")
    with (
        pytest.raises(StorageError, match="notes is not part"),
        stage_output_directory(tmp_path, ["other", "notes"], True),
    ):
        pass
    assert list_files(tmp_path) == {"notes": "mine", "result": "new"}


def test_a_file_and_a_directory_never_replace_each_other(tmp_path):
    (tmp_path / "file").write_text("mine")
    with (
        pytest.raises(StorageError, match="not a directory"),
        stage_output_directory(tmp_path / "file", ["result"], True),
    ):
        pass
    with pytest.raises(StorageError, match="not a file"):
        write(tmp_path, "text", overwrite=True)


@pytest.mark.parametrize("location", ["s3://bucket/out.npz", "", None, "out.csv"])
def test_unusable_names_are_refused(location):
    with pytest.raises(OptionError):
        parse_output_path(location, ".npz")
