"""Wrong arguments give only StreamidxError, or exit status 2. Callables and flags are found by introspection.

No value here is a URL or an address, and the options that name a remote resource are never passed.
"""

import argparse
import contextlib
import dataclasses
import decimal
import inspect
import io
import itertools
import os
import random
import shutil
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import streamidx
from streamidx import cli, options

NETWORK_OPTIONS = {"scheduler", "host", "port", "model", "anonymous"}
# With valid arguments, these listen on a socket, download a model or start a dozen processes.
SKIPPED_COMMANDS = {"serve", "embed", "embed_documents", "compile", "compile_kernels"}
# A huge value of these is valid, and takes for ever.
ITERATION_OPTIONS = {"passes", "epochs"}
SKIPPED_OPTIONS = NETWORK_OPTIONS | ITERATION_OPTIONS

WRONG_TEXTS = [
    *[
        "",
        " ",
        ".",
        "-1",
        "0",
        "1.5",
        "nan",
        "1e999",
        "9" * 20,
        "9" * 400,
        "²",
        "1-" + "9" * 20,
        "(",
        '"',
        "%",
        "=",
        "*",
    ],
    *[
        "a\x1b[2J\nb",
        "\udcff",
        "\udcff.parquet",
        "月",
        "x" * 5000,
        "loop",
        "loop/a.parquet",
        "rows.csv/a.parquet",
        "~none",
    ],
]
WRONG_VALUES = [
    *WRONG_TEXTS,
    *["a\0b", "a\0.parquet", "\ud800", "\ud800.parquet", b"\xff", Path("a\0b"), Path("missing")],
    *[
        None,
        True,
        -1,
        0,
        1.5,
        10**20,
        10**400,
        float("nan"),
        float("inf"),
        1j,
        decimal.Decimal("nan"),
        object(),
    ],
    *[[], [None], [[0], [1, 2]], [1, "a"], ["a\0b"], ["\ud800"], [pd.NA], {}, {1: 2}, {0}, slice("a"), slice(0, 1, 0)],
    *[pd.NA, pd.NaT, pd.Series([1, 2]), pd.DataFrame({"a": [1]}), pa.array([1, None]), pa.scalar(1)],
    *[np.array(1), np.array([]), np.array([True, False]), np.zeros((2, 2)), np.array(["a", "b"])],
]
# Values that each declared option gets in each function. Every option gets every value in its own test.
OPTION_SAMPLE_SIZE = 3

OPTION_GROUPS = options.Options.__subclasses__()
FUNCTIONS = [name for name in streamidx.__all__ if inspect.isfunction(getattr(streamidx, name))]
METHODS = [name for name, _ in inspect.getmembers(streamidx.Index, inspect.isfunction) if not name.startswith("_")]

# Valid values by parameter name, so that a call gets as far as its one wrong argument. A new parameter belongs here.
VALID_VALUES = {
    **dict.fromkeys(["index", "path"], "index"),
    **dict.fromkeys(["sources", "against", "source"], "rows.csv"),
    **dict.fromkeys(["query", "text", "pattern"], "otter"),
    **dict.fromkeys(["queries", "texts", "phrases", "iterable", "matches"], ("otter",)),
    **dict.fromkeys(["paths", "indexes"], ("index",)),
    **dict.fromkeys(["file", "output"], "output.parquet"),
    **{"folder": "output", "id": "a", "ids": ("a",), "column": "year", "name": "name"},
}
# One pass keeps each of the calls that succeed quick.
VALID_OVERRIDES = {"lsa": {"passes": 1}, "build": {"path": "output"}, "merge": {"path": "output"}}


@pytest.fixture(scope="module")
def original_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    (directory / "rows.csv").write_text("id,text,year\na,otter swims,1\nb,otter sleeps,2\nc,elk swims,2\n")
    streamidx.build(directory / "rows.csv", directory / "index", keep="year")
    (directory / "loop").symlink_to("loop")
    return directory


@pytest.fixture
def reset_directory(original_directory, tmp_path, monkeypatch):
    """Returns a function that restores the working directory, where every relative path leads."""
    directory = tmp_path / "work"
    monkeypatch.chdir(tmp_path)

    def reset():
        os.chdir(tmp_path)
        shutil.rmtree(directory, ignore_errors=True)
        os.chdir(shutil.copytree(original_directory, directory, symlinks=True))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))

    return reset


def describe_failure(name, value, error):
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/streamidx/" in frame.filename]
    return (
        f"{name}={value!a:.30}: {error!a:.90} at {frames[-1].filename.rpartition('/streamidx/')[2]}:{frames[-1].lineno}"
    )


def sample_option_values(group, name, rng):
    """One of any values, and some that pass the option's parser and so reach the code behind it."""
    accepted = []
    for value in [] if name in SKIPPED_OPTIONS else WRONG_VALUES:
        with contextlib.suppress(streamidx.StreamidxError):
            if getattr(group(**{name: value}), name) != getattr(group(), name):
                accepted.append(value)
    return [rng.choice(WRONG_VALUES), *rng.sample(accepted, min(len(accepted), OPTION_SAMPLE_SIZE))]


def iter_wrong_keywords(function, rng):
    groups = {
        field.name: group for group in getattr(function, "option_groups", ()) for field in dataclasses.fields(group)
    }
    own_names = inspect.signature(inspect.unwrap(function)).parameters
    for name in inspect.signature(function).parameters:
        if name in groups and name not in own_names:
            yield from ((name, value) for value in sample_option_values(groups[name], name, rng))
        else:
            yield from ((name, value) for value in WRONG_VALUES)


def find_failures(function, reset_directory):
    overrides, failures = VALID_OVERRIDES.get(function.__name__, {}), []
    valid_keywords = {
        name: VALID_VALUES[name]
        for name, parameter in inspect.signature(function).parameters.items()
        if (parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD)
        or name in ("file", "query")
    }
    for name, value in iter_wrong_keywords(function, random.Random(0)):
        if name in SKIPPED_OPTIONS:
            continue
        reset_directory()
        try:
            result = function(**valid_keywords | overrides | {name: value})
            if isinstance(result, Iterator | pa.RecordBatchReader):
                list(result)
        except streamidx.StreamidxError:
            pass
        except Exception as error:
            failures.append(describe_failure(name, value, error))
    return failures


@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - SKIPPED_COMMANDS))
def test_a_function_raises_only_streamidx_errors(name, reset_directory):
    failures = find_failures(getattr(streamidx, name), reset_directory)
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("name", METHODS)
def test_a_method_raises_only_streamidx_errors(name, original_directory):
    failures = find_failures(getattr(streamidx.open(original_directory / "index"), name), lambda: None)
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("group", OPTION_GROUPS)
def test_an_option_raises_only_streamidx_errors(group):
    failures = []
    for field, value in itertools.product(dataclasses.fields(group), WRONG_VALUES):
        try:
            group(**{} if field.name in NETWORK_OPTIONS else {field.name: value})
        except streamidx.StreamidxError:
            pass
        except Exception as error:
            failures.append(describe_failure(field.name, value, error))
    assert not failures, "\n".join(failures)


def make_argv(name, actions, wrong_action, wrong_text):
    argv = [name, "--passes=1"] if name == "lsa" else [name]
    for action in actions:
        if action is wrong_action:
            text = wrong_text
        elif action.required or (action.dest in ("query", "ids", "output") and not action.choices):
            text = (
                "output" if action.dest == "output" and "parquet" not in action.metavar else VALID_VALUES[action.dest]
            )
            text = text if isinstance(text, str) else text[0]
        else:
            continue
        argv.append(f"{action.option_strings[-1]}={text}" if action.option_strings else text)
    return argv


@pytest.mark.parametrize("name", sorted(set(cli.COMMANDS) - SKIPPED_COMMANDS))
def test_a_command_exits_without_a_traceback(name, reset_directory, capfd):
    parser, rng, failures = cli.make_parser(), random.Random(0), []
    (commands,) = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    actions = [action for action in commands.choices[name]._actions if action.dest not in SKIPPED_OPTIONS]
    for action in actions:
        is_declared = action.default is argparse.SUPPRESS or action.nargs == 0
        for text in rng.sample(WRONG_TEXTS, OPTION_SAMPLE_SIZE) if is_declared else WRONG_TEXTS:
            reset_directory()
            try:
                status = cli.main(make_argv(name, actions, action, text))
            except SystemExit as exit:
                status = exit.code
            except Exception as error:
                failures.append(describe_failure(action.dest, text, error))
                continue
            if status not in (0, 2) or "\x1b" in "".join(capfd.readouterr()):
                failures.append(f"{action.dest}={text!a:.30}: exit status {status}, or a raw escape character")
    assert not failures, "\n".join(failures)
