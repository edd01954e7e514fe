"""The public functions can be discovered through help(), Tab completion and a type checker."""

import inspect
import os
import re
import runpy
import subprocess
import sys
import zipfile

import pytest

import streamidx
from streamidx import cli
from streamidx.errors import OptionError
from tests.conftest import ROOT

FUNCTIONS = [value for name in streamidx.__all__ if inspect.isfunction(value := getattr(streamidx, name))]
METHODS = [value for name, value in inspect.getmembers(streamidx.Index, inspect.isfunction) if name[0] != "_"]
# The commands whose function has another name.
FUNCTION_NAMES = {
    "search": "Index.search Index.search_many",
    "count": "Index.count_matches Index.count_facets Index.count_many Index.count_phrases",
    "select": "export_documents",
    "embed": "embed_documents",
    "word2vec": "train_word2vec",
    "terms": "Index.find_terms",
    "upgrade": "upgrade_index",
    "compile": "compile_kernels",
    "dedupe": "remove_duplicates",
    "overlap": "measure_overlap",
}
# Flags that choose a command's output format, its input file or the method that it calls.
COMMAND_ONLY = {
    "count": {"by", "phrase"},
    "search": {"explain", "like"},
    "info": {"json"},
}


# The flags of `serve` configure the ASGI server, which a Python caller brings.
@pytest.mark.parametrize("name", sorted(set(cli.COMMANDS) - {"serve"}))
def test_every_flag_is_in_the_signature_and_the_docstring(name):
    (commands,) = (action.choices for action in cli.make_parser()._actions if isinstance(action.choices, dict))
    flags = {action.dest for action in commands[name]._actions if action.option_strings} - {"help", "output"}
    documented = set()
    for path in FUNCTION_NAMES.get(name, name).split():
        function = getattr(streamidx.Index if "." in path else streamidx, path.rpartition(".")[2])
        documented |= inspect.signature(function).parameters.keys() & re.findall(r"(?m)^(\w+) : ", function.__doc__)
    assert flags - documented == COMMAND_ONLY.get(name, set())


def test_every_parameter_has_a_type_and_a_description():
    problems = []
    for function in FUNCTIONS + METHODS:
        for name, parameter in inspect.signature(function).parameters.items():
            is_described = re.search(rf"(?m)^{name} : \S.*\n    \S", function.__doc__)
            if parameter.kind is parameter.VAR_KEYWORD or not (is_described or name in ("self", "iterable")):
                problems.append(f"{function.__name__}({name})")
    assert problems == []


def test_the_signature_shows_types_and_defaults():
    signature = str(inspect.signature(streamidx.build))
    assert "norm: Literal['l2', 'l1', 'none'] | None = 'l2'" in signature
    assert "memory: int | str | None = '1GB'" in signature
    assert "lowercase : bool | None, default True\n    If False, keep letter case." in streamidx.build.__doc__
    assert "min_df: int | float | None = <as in the index>" in str(inspect.signature(streamidx.reweigh))


def test_the_shown_defaults_can_be_passed(tmp_path):
    streamidx.build(streamidx.texts(["a b", "a c"]), tmp_path / "index", min_df=2)
    arguments = inspect.signature(streamidx.reweigh).bind(tmp_path / "index")
    arguments.apply_defaults()
    assert not streamidx.reweigh(*arguments.args, **arguments.kwargs).changed


@pytest.mark.parametrize(("typed", "expected"), [("text_col", "text_column"), ("overwite", "overwrite")])
def test_an_unknown_keyword_suggests_the_nearest(typed, expected):
    with pytest.raises(OptionError, match=rf"Did you mean {expected}\?"):
        streamidx.build("rows.csv", "index", **{typed: "x"})


@pytest.mark.parametrize(("options", "has_bars"), [({}, True), ({"quiet": True}, False), ({"progress": False}, False)])
def test_progress_true_draws_bars(tmp_path, capsys, options, has_bars):
    streamidx.build(streamidx.texts(["otter", "elk"]), tmp_path / "index", **{"progress": True} | options)
    assert ("100%|" in capsys.readouterr().err) == has_bars


def test_the_option_types_are_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts/reference.py"))
    assert script["OPTION_TYPES"].read_text() == script["format_option_types"](), "Run scripts/reference.py."


def test_mypy_checks_calls_against_the_wheel(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    script = (ROOT / "tests/api/typed_usage.py").read_text()
    assert [function.__name__ for function in FUNCTIONS if f"streamidx.{function.__name__}(" not in script] == []
    mistakes = [
        'streamidx.build("a", "b", text_colum="c")',
        'streamidx.reweigh("a", tf="logarithm")',
        'streamidx.open("a").search("b", requier="c")',
        'streamidx.biuld("a", "b")',
    ]
    (tmp_path / "valid.py").write_text(script)
    (tmp_path / "invalid.py").write_text("\n".join(["import streamidx", *mistakes]))
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site-packages")
    # The dependencies are skipped, since reading them takes most of a minute.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\n[mypy-numba.*,llvmlite.*,pyarrow.*,numpy.*,scipy.*,matplotlib.*,distributed.*,"
        "dask.*,sklearn.*,pandas.*,polars.*]\nfollow_imports = skip\nfollow_imports_for_stubs = true\n"
    )
    result = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--cache-dir", os.devnull, "valid.py", "invalid.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site-packages")},
        capture_output=True,
        text=True,
    )
    locations = re.findall(r"(?m)^(\S+:\d+): error", result.stdout)
    assert locations == [f"invalid.py:{line}" for line in range(2, 2 + len(mistakes))], result.stdout + result.stderr
    assert 'did you mean "text_column"' in result.stdout
