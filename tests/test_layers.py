import ast
import subprocess
import sys

import streamidx
from tests.conftest import ROOT

# Imports point down this list only.
LAYERS = """
    __main__ cli server langchain llama_index retrieval __init__ api sklearn similarity_join deduplication
    keyword_extraction decomposition exporters word_vectors inspection index vectorizer option_types signatures
    indexer precompile search reader execution postings embeddings docstore vocabulary analysis sources weighting
    storage kernels display iteration options option_parsers errors messages lazy concurrency
""".split()  # noqa: SIM905
SOURCES = sorted((ROOT / "streamidx").rglob("*.py"))


def get_layer(path):
    return path.relative_to(ROOT / "streamidx").parts[0].removesuffix(".py")


def find_nodes(kind):
    return [
        (path, node) for path in SOURCES for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)
    ]


def test_imports_point_down():
    imports = [(path, node.module) for path, node in find_nodes(ast.ImportFrom) if node.module.startswith("streamidx.")]
    upward = [(p, m) for p, m in imports if LAYERS.index(m.split(".")[1]) < LAYERS.index(get_layer(p))]
    assert imports and upward == []


def test_only_the_codecs_handle_mapped_files():
    """Everything above them gets verified data, and so cannot forget a checksum."""
    raw_modules = {"streamidx.storage.array_file", "streamidx.storage.checksums"}
    importers = {get_layer(path) for path, node in find_nodes(ast.ImportFrom) if node.module in raw_modules}
    viewers = {get_layer(path) for path, node in find_nodes(ast.Attribute) if node.attr in ("view_record", "verifier")}
    assert importers | viewers == {"storage", "postings", "vocabulary", "docstore"}


def test_no_cached_property_can_be_replaced_by_a_racing_thread():
    users = {get_layer(path) for path, node in find_nodes(ast.Attribute) if node.attr == "cached_property"}
    assert users == {"concurrency"}


def test_only_the_command_prints():
    assert {get_layer(path) for path, node in find_nodes(ast.Name) if node.id == "print"} == {"cli"}


def test_help_loads_no_library():
    code = (
        "import sys, streamidx.cli as c; c.make_parser().format_help(); print({'numpy', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_plain_search_imports_neither_pyarrow_nor_the_compiler(tmp_path):
    streamidx.build(streamidx.texts(["ice on the moon", "water on Mars"]), tmp_path / "index")
    program = (
        "import sys, streamidx.cli; streamidx.cli.main(['search', sys.argv[1], 'moon']);"
        "print({'numba', 'numpy.ma', 'pyarrow', 'scipy'} & set(sys.modules))"
    )
    for _ in range(2):  # The first run may compile.
        result = subprocess.run([sys.executable, "-c", program, tmp_path / "index"], capture_output=True, text=True)
    assert result.stdout.endswith("ice on the moon\nset()\n")
