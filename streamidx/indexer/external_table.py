"""Inverts a table that is compared with an index but not added to it, such as the source of --against."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from streamidx.docstore.fields import unify_schemas
from streamidx.docstore.reader import DocumentReader
from streamidx.execution.task_runner import Result, TaskRunner, get_scratch_path
from streamidx.indexer.discovery import SourceDiscovery, SourceSet
from streamidx.indexer.inversion import get_inversion_identity, invert_sources
from streamidx.indexer.pending import PendingIndex
from streamidx.indexer.report import Report
from streamidx.indexer.segments import Segment
from streamidx.options import Analysis, Reading
from streamidx.sources import discover_sources
from streamidx.storage.manifest import Manifest


class ExternalTable:
    """Discovers the sources at once, so that a wrong path is refused before anything is written.

    Its positions are stored only `with_tokens`, and then none is cut off by --max-doc-tokens.
    Its text is stored `with_tokens` or `with_text`.
    """

    def __init__(
        self, sources: Any, reading: Reading, output_path: Path, with_tokens: bool = False, with_text: bool = False
    ) -> None:
        self._reading = dataclasses.replace(reading, store_text=with_tokens or with_text, positions=with_tokens)
        scratch_path = get_scratch_path(output_path)
        self._discovery = SourceDiscovery(lambda: discover_sources(sources, self._reading, scratch_path))

    def get_identity(self, analysis: Analysis) -> Any:
        """Return the table's part of the `identity` for `TaskRunner.begin`."""
        return get_inversion_identity(self._reading, analysis)

    def run(
        self, runner: TaskRunner, manifest: Manifest, attempt: Callable[[list[Segment], DocumentReader, Report], Result]
    ) -> Result:
        """Invert the sources with the manifest's analysis, and pass `attempt` their segments, of one part each.

        Both steps are repeated if a source changes or an intermediate file is corrupt.
        """

        def invert_and_attempt(source_set: SourceSet) -> Result:
            pending, report = PendingIndex.from_manifest_options(manifest), Report()
            reading = self._reading
            if reading.strip_markup is None:
                reading = dataclasses.replace(reading, strip_markup=pending.reading.strip_markup)
            analysis = pending.analysis
            if reading.positions:
                analysis = dataclasses.replace(analysis, max_doc_tokens=None)
            chunks = invert_sources(runner, source_set, reading, analysis, report)
            source_set.check_unchanged()
            pending.add_chunks(chunks, source_set.entries)
            documents = DocumentReader(pending.stores, unify_schemas(pending.schemas), runner.directory)
            return attempt(pending.segments, documents, report)

        return self._discovery.run_with_retries(runner, [], invert_and_attempt)
