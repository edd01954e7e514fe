"""Real models, which the first run downloads."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
from huggingface_hub import snapshot_download
from starlette.testclient import TestClient

import streamidx
from streamidx.embeddings.encoders import load_encoder
from streamidx.embeddings.model_files import DEFAULT_MODEL, locate_model
from streamidx.errors import InputError, LimitError, OptionError
from streamidx.server import create_app

STATIC_MODEL = "minishlab/potion-base-8M"
SENTENCES = [
    "The physician prescribed antibiotics for the infection",
    "Share prices fell after the bank raised interest rates",
    "The striker scored twice in the second half",
    "Simmer the onions in butter, then add flour",
    "The telescope observed a distant galaxy",
    "The compiler reported a syntax error",
]
TEXTS = [f"{sentence} on {day}." for day in ("Monday", "Tuesday", "Friday", "Sunday") for sentence in SENTENCES]


@pytest.mark.parametrize("flags", [(), ("--model", STATIC_MODEL)])
def test_command_finds_paraphrases(tmp_path, command, flags):
    path = streamidx.build(pa.table({"text": [*TEXTS, "", "lorem " * 600]}), tmp_path / "index").path
    status, _, stderr = command("embed", path, *flags)
    assert status == 0 and "Encoded 26 rows" in stderr and "1 truncated" in stderr
    assert "Nothing to do" in command("embed", path)[2]
    (tmp_path / "queries").write_text("q1\tdoctor medicine\nq2\tastronomy stars\n")
    for scoring in "dense", "hybrid":
        status, stdout, stderr = command("search", path, "doctor medicine", "--scoring", scoring, "-k", 4)
        assert (status, stdout.count("physician"), stderr) == (0, 4, "")
        arguments = "--queries", tmp_path / "queries", "--output", "trec", "-k", 1
        lines = command("search", path, "--scoring", scoring, *arguments)[1].splitlines()
        assert [int(line.split()[2]) % 6 for line in lines] == [0, 4]
    assert command("search", path, "--like", 2, "--scoring", "dense", "-k", 3)[1].count("striker") == 3
    assert "cosine or bm25" in command("search", path, "bank", "--scoring", "dense", "--explain")[2]


def test_a_small_job_has_tasks_for_several_workers(tmp_path):
    path, updates = streamidx.build(pa.table({"text": TEXTS}), tmp_path / "index").path, []
    streamidx.embed_documents(path, progress=updates.append)
    assert {update.total for update in updates if update.stage == "Encoding"} == {6}


def test_model_over_the_memory_budget_is_refused(tmp_path):
    path = streamidx.build(pa.table({"text": TEXTS}), tmp_path / "index").path
    with pytest.raises(LimitError, match="needs memory="):
        streamidx.embed_documents(path, download_original_weights(), memory="512MB")


def download_original_weights():
    return snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json", "model.safetensors"])


def test_the_default_model_encodes_queries_with_the_original_weights():
    expected, _ = load_encoder(download_original_weights()).encode_texts(SENTENCES)
    actual, _ = load_encoder(DEFAULT_MODEL).encode_texts(SENTENCES, is_query=True)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_quantized_default_agrees_with_the_original_weights():
    """The two share no weights file, settings or runtime."""
    original = load_encoder(download_original_weights())
    texts = [*SENTENCES, " ".join(TEXTS * 2)]
    (actual, actual_count), (expected, expected_count) = (
        encoder.encode_texts(texts) for encoder in (load_encoder("all-MiniLM-L6-v2"), original)
    )
    assert (actual * expected).sum(axis=1).min() >= 0.98
    assert actual_count == expected_count == 1


def test_directory_settings_and_identity(tmp_path):
    directory = shutil.copytree(locate_model(STATIC_MODEL).directory, tmp_path / "model")
    path = streamidx.build(pa.table({"text": TEXTS}), tmp_path / "index").path
    streamidx.embed_documents(path, directory)
    expected = streamidx.open(path).search("football", scoring="dense")
    moved = directory.rename(tmp_path / "moved")
    assert streamidx.open(path).search("football", scoring="dense", model=moved) == expected

    plain = load_encoder(str(moved))
    (moved / "config_sentence_transformers.json").write_text(json.dumps({"prompts": {"query": "find: "}}))
    prompted = load_encoder(str(moved))
    assert np.array_equal(prompted.encode_texts(["cat"], is_query=True)[0], plain.encode_texts(["find: cat"])[0])
    assert np.array_equal(prompted.encode_texts([" " * 10_000 + "cat"])[0], plain.encode_texts(["cat"])[0])
    with pytest.raises(OptionError, match="different model"):
        streamidx.open(path).search("football", scoring="dense", model=moved)
    (moved / "modules.json").write_text(json.dumps([{"type": "custom_code.Module", "path": ""}]))
    with pytest.raises(InputError, match="unsupported Module"):
        load_encoder(str(moved))


def test_a_static_model_ignores_its_onnx_graph(tmp_path):
    directory = shutil.copytree(locate_model(STATIC_MODEL).directory, tmp_path / "model")
    shutil.copytree(locate_model(DEFAULT_MODEL).directory / "onnx", directory / "onnx", dirs_exist_ok=True)
    assert locate_model(str(directory)).weights == "model.safetensors"


def test_a_directory_is_loaded_once_and_external_data_is_part_of_its_identity(tmp_path):
    directory = shutil.copytree(locate_model(DEFAULT_MODEL).directory, tmp_path / "model")
    (data_path := directory / "onnx/model.onnx_data").write_bytes(b"first")
    encoder = load_encoder(str(directory))
    assert load_encoder(str(directory)) is encoder
    data_path.write_bytes(b"other")
    assert not load_encoder(str(directory)).model.is_equivalent(encoder.model)


@pytest.mark.parametrize("name", [DEFAULT_MODEL, STATIC_MODEL])
def test_a_cached_model_loads_offline(monkeypatch, name):
    expected = locate_model(name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert locate_model(name) == expected


def test_server_ranks_by_vectors(tmp_path):
    path = streamidx.build(pa.table({"text": TEXTS}), tmp_path / "index").path
    streamidx.embed_documents(path, STATIC_MODEL)
    with TestClient(create_app(path), base_url="http://localhost") as client:
        assert "hybrid" in client.get("/api/info").json()["scorings"]
        response = client.get("/api/search", params={"q": "astronomy", "scoring": "hybrid", "k": 4}).json()
    assert response["total"] == len(TEXTS)
    assert [int(hit["id"]) % 6 for hit in response["hits"]] == [4] * 4
