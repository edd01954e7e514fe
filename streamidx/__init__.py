"""TF-IDF and exact search for corpora larger than memory."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from streamidx.api import (
        append,
        build,
        check,
        compile_kernels,
        delete,
        embed_documents,
        export,
        export_documents,
        info,
        keywords,
        lsa,
        measure_overlap,
        merge,
        neighbors,
        open,
        open_lsa,
        remove_duplicates,
        reweigh,
        train_word2vec,
        upgrade_index,
    )
    from streamidx.errors import StreamidxError
    from streamidx.index import Index
    from streamidx.search.hits import Hit
    from streamidx.sources import texts

__all__ = [
    "Hit",
    "Index",
    "StreamidxError",
    "append",
    "build",
    "check",
    "compile_kernels",
    "delete",
    "embed_documents",
    "export",
    "export_documents",
    "info",
    "keywords",
    "lsa",
    "measure_overlap",
    "merge",
    "neighbors",
    "open",
    "open_lsa",
    "remove_duplicates",
    "reweigh",
    "texts",
    "train_word2vec",
    "upgrade_index",
]

# Names are loaded on first use, so that `streamidx --help` does not wait for the libraries.
_MODULES = {"Hit": "search.hits", "Index": "index", "StreamidxError": "errors", "texts": "sources"}


def _load_attribute(name: str) -> Any:
    if name in ("errors", "sklearn"):  # modules, of which the second needs an extra
        return importlib.import_module(f"streamidx.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'streamidx' has no attribute {name!r}")
    return getattr(importlib.import_module(f"streamidx.{_MODULES.get(name, 'api')}"), name)


if not TYPE_CHECKING:  # A type checker would accept any misspelled name.
    __getattr__ = _load_attribute


def __dir__() -> list[str]:
    return __all__
