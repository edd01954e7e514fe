"""Expansion of directories, prefixes and globs: one matcher, and a walk each for file systems and object stores."""

import fnmatch
import functools
import os
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from streamidx.lazy import compile_lazily
from streamidx.sources.object_store import RemoteObject
from streamidx.sources.source import ListedFile
from streamidx.storage.index_directory import LOCK

_WILDCARD = compile_lazily(r"[*?[]")

States: TypeAlias = frozenset[int]  # indexes of the segments that the next name may match


class Glob:
    """A nondeterministic automaton over path segments. A pattern that matches a directory matches all below it.

    As in a shell, a hidden name is matched only by a segment that starts with a dot.
    """

    def __init__(self, segments: Sequence[str] = ()) -> None:
        self._segments = [*segments, "**"]
        self.start = self._skip_empty_matches({0})

    def advance(self, states: States, name: str) -> States:
        """Return the states after `name`. They are empty if no path through `name` can match."""
        targets = set()
        for state in states:
            segment = self._segments[state]
            if name.startswith(".") and not segment.startswith("."):
                continue
            if segment == "**":
                targets.add(state)
            elif fnmatch.fnmatchcase(name, segment):
                targets.add(state + 1)
        return self._skip_empty_matches(targets)

    def matches(self, states: States, *names: str) -> bool:
        return len(self._segments) - 1 in functools.reduce(self.advance, names, states)

    def _skip_empty_matches(self, states: set[int]) -> States:
        for state, segment in enumerate(self._segments[:-1]):
            if segment == "**" and state in states:
                states.add(state + 1)
        return frozenset(states)


def expand_local_glob(pattern: Path, exclude: Path | None) -> Iterator[ListedFile]:
    if (depth := _find_first_wildcard(pattern.parts)) is None:
        return
    root = Path(*pattern.parts[:depth])
    if root.is_dir() and not any(_is_index(directory, exclude) for directory in root.parents):
        yield from walk_directory(root, exclude, pattern.parts[depth:])


def walk_directory(root: Path, exclude: Path | None, segments: Sequence[str] = ()) -> Iterator[ListedFile]:
    """Yield the files under `root` that match the glob `segments`, except those of indexes and of `exclude`.

    A directory that symlinks make reachable by several paths gives its files once, by its own path if that matches.
    """
    glob, root_ancestors = Glob(segments), set(root.resolve().parents)
    visits: dict[Path, list[States]] = {}
    pending = deque([(root, glob.start)])
    while pending:
        directory, states = pending.pop()
        earlier_states = visits.setdefault(resolved := directory.resolve(), [])
        if states in earlier_states or resolved in root_ancestors or _is_index(directory, exclude):
            continue
        with os.scandir(directory) as scan:
            entries = sorted(map(_describe_entry, scan), reverse=True)
        prefix, resolved_prefix = format_prefix(directory), format_prefix(resolved)
        while entries:  # Each is freed as its file is yielded.
            name, is_directory, is_regular = entries.pop()
            if not is_directory:
                if glob.matches(states, name) and not any(glob.matches(earlier, name) for earlier in earlier_states):
                    yield ListedFile(prefix, name, resolved_prefix, is_regular)
            elif next_states := glob.advance(states, name):
                child = directory / name
                (pending.appendleft if child.is_symlink() else pending.append)((child, next_states))
        earlier_states.append(states)


def _describe_entry(entry: os.DirEntry[str]) -> tuple[str, bool, bool]:
    """Return its name, whether it leads to a directory, and whether it is itself a regular file."""
    # A symlink's target may be missing, forbidden or a loop, which os.path.isdir accepts and DirEntry.is_dir does not.
    is_directory = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112
    return entry.name, is_directory, entry.is_file(follow_symlinks=False)


def format_prefix(directory: Path) -> str:
    """Return what precedes a file's name in `str(directory / name)`."""
    return str(directory / "_")[:-1]


def expand_object_glob(pattern: RemoteObject) -> list[RemoteObject]:
    parts = pattern.path.split("/")
    depth = _find_first_wildcard(parts)
    return [] if depth is None else walk_prefix(pattern._replace(path="/".join(parts[:depth])), parts[depth:])


def walk_prefix(root: RemoteObject, segments: Sequence[str] = ()) -> list[RemoteObject]:
    """Return the objects under `root` that match the glob `segments`, except those of indexes."""
    glob = Glob(segments)
    # One level is listed first, so that bucket/2024-* does not list the whole bucket. On GCS, pyarrow would leave out
    # the prefixes of that level.
    is_recursive = not segments or segments[0] == "**" or root.store.scheme == "gs"
    objects = []
    for entry, is_object in root.list_entries(is_recursive):
        if is_object:
            objects.append(entry)
        elif not is_recursive and glob.advance(glob.start, entry.name):
            objects += [inner for inner, is_inner_object in entry.list_entries() if is_inner_object]
    indexes = tuple(entry.path.removesuffix(LOCK) for entry in objects if entry.name == LOCK)
    return [
        entry
        for entry in objects
        if glob.matches(glob.start, *entry.path[len(root.path) + 1 :].split("/")) and not entry.path.startswith(indexes)
    ]


def _find_first_wildcard(segments: Sequence[str]) -> int | None:
    return next((depth for depth, segment in enumerate(segments) if _WILDCARD.search(segment)), None)


def _is_index(directory: Path, exclude: Path | None) -> bool:
    return (directory / LOCK).exists() or (exclude is not None and directory.resolve() == exclude.resolve())
