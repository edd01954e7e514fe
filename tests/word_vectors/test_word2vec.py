import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from gensim.models import KeyedVectors

import streamidx
from streamidx.errors import InputError, LimitError, OptionError, StorageError
from streamidx.options import Running, Word2Vec
from streamidx.word_vectors import checkpoints, corpus, training

OPTIONS = {"dimensions": 12, "epochs": 3, "sample": 0, "workers": 1}
TOPICS = "cat", "ship", "café"


def make_texts():
    """Each document has the words of one topic, so that a window across documents would mix them."""
    rng = np.random.default_rng(0)
    return [" ".join(f"{TOPICS[row % 3]}{i}" for i in rng.integers(8, size=4)) for row in range(1500)] + ["", "rare"]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return streamidx.build(streamidx.texts(make_texts()), tmp_path_factory.mktemp("word2vec") / "index")


@pytest.fixture(autouse=True)
def _shrink_blocks(monkeypatch):
    monkeypatch.setattr(corpus, "BLOCK_POSITIONS", 250)


def interrupt_training(index, path, update_count=20, **options):
    updates = []

    def interrupt(update):
        updates.append(update)
        if len(updates) == update_count:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        streamidx.train_word2vec(index, path, progress=interrupt, **OPTIONS | options)
    assert not path.exists()


def count_trained_blocks(index, path, **options):
    updates = []
    streamidx.train_word2vec(index, path, progress=updates.append, **OPTIONS | options)
    return sum(update.stage == "Training" for update in updates)


@pytest.mark.parametrize(("algorithm", "workers"), [("skipgram", 1), ("cbow", 1), ("skipgram", 2)])
def test_nearest_words_share_a_topic(index, tmp_path, algorithm, workers):
    result = streamidx.train_word2vec(index, tmp_path / "v.bin", **OPTIONS | {"workers": workers}, algorithm=algorithm)
    for topic in TOPICS:
        assert {term for term, _ in result.find_nearest(f"{topic}0", 7)} == {f"{topic}{i}" for i in range(1, 8)}
    assert [path.name for path in tmp_path.iterdir()] == ["v.bin"]


@pytest.mark.parametrize("name", ["v.bin", "v.txt", "v.VEC"])
def test_gensim_loads_the_same_vectors(index, tmp_path, name):
    result = streamidx.train_word2vec(index, tmp_path / name, **OPTIONS)
    loaded = KeyedVectors.load_word2vec_format(result.path, binary=name == "v.bin")
    counts = Counter(" ".join(make_texts()).split())
    assert loaded.index_to_key == result.terms == sorted(set(counts) - {"rare"}, key=lambda t: (-counts[t], t))
    assert result.counts.tolist() == [counts[term] for term in result.terms]
    np.testing.assert_array_equal(loaded.vectors, result.vectors)
    np.testing.assert_array_equal(loaded["cat1"], result.get_vector("CAT1"))
    actual, expected = result.find_nearest("cat1", 100), loaded.most_similar("cat1", topn=100)
    assert dict(actual) == pytest.approx(dict(expected), abs=1e-5)
    assert actual == sorted(actual, key=lambda pair: -pair[1])
    for word in "rare", "cat1 cat2", None, "\udc80":
        with pytest.raises(OptionError):
            result.find_nearest(word)


def test_the_seed_decides_the_bits(index, tmp_path):
    first, repeated, other = (
        streamidx.train_word2vec(index, tmp_path / "v.bin", overwrite=True, seed=seed, **OPTIONS).path.read_bytes()
        for seed in (1, 1, 2)
    )
    assert first == repeated != other


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_resumed_run_gives_the_same_bits(tmp_path, shrink, monkeypatch, is_killed):
    shrink(chunk_rows=200, shard_rows=400)
    index = streamidx.build(streamidx.texts(make_texts()), tmp_path / "index")
    assert len(index.reader.shards) > 2
    block_count = count_trained_blocks(index, tmp_path / "expected.bin")
    with monkeypatch.context() as patch:
        if is_killed:  # Only the periodic checkpoint is saved.
            is_due, save = iter([False] * 29 + [True] + [False] * 99), checkpoints.CheckpointStore.save
            patch.setattr(checkpoints.CheckpointStore, "is_due", lambda _: next(is_due))
            patch.setattr(checkpoints.CheckpointStore, "save", lambda *args: args[-1] == 30 and save(*args))
        interrupt_training(index, tmp_path / "actual.bin", 40)
    remaining_count = count_trained_blocks(index, tmp_path / "actual.bin")
    assert remaining_count == block_count - 30 if is_killed else remaining_count <= block_count - 40
    assert (tmp_path / "actual.bin").read_bytes() == (tmp_path / "expected.bin").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["actual.bin", "expected.bin", "index"]


@pytest.mark.parametrize("algorithm", ["skipgram", "cbow"])
def test_paged_input_weights_give_the_same_bits(tmp_path, monkeypatch, algorithm):
    rng = np.random.default_rng(1)
    texts = [" ".join(f"w{i}" for i in rng.zipf(1.1, 30) % 1500) for _ in range(300)]
    index = streamidx.build(streamidx.texts(texts), tmp_path / "index", stop_words=["w1"])
    options = {"algorithm": algorithm, "min_count": 2}
    expected = streamidx.train_word2vec(index, tmp_path / "expected.bin", **OPTIONS | options)
    assert len(expected.terms) > 1000
    monkeypatch.setattr(corpus._Budget, "count_slots", lambda *_: 500)
    for module in checkpoints, training:
        monkeypatch.setattr(module, "CHUNK_VALUES", 5000)
    interrupt_training(index, tmp_path / "actual.bin", 40, **options)
    assert count_trained_blocks(index, tmp_path / "actual.bin", **options) <= 3 * 36 - 39
    assert (tmp_path / "actual.bin").read_bytes() == expected.path.read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["actual.bin", "expected.bin", "index"]


@pytest.mark.parametrize("change", ["options", "*.scratch", "*.json"])
def test_an_unusable_checkpoint_restarts_training(index, tmp_path, change):
    block_count = count_trained_blocks(index, tmp_path / "expected.bin")
    interrupt_training(index, tmp_path / "actual.bin", seed=int(change == "options"))
    if change != "options":
        path = max(tmp_path.glob(f".actual.bin*/{change}"))
        content = bytearray(path.read_bytes())
        content[-1 if change == "*.json" else len(content) // 2] ^= 1
        path.write_bytes(content)
    assert count_trained_blocks(index, tmp_path / "actual.bin") == block_count
    assert (tmp_path / "actual.bin").read_bytes() == (tmp_path / "expected.bin").read_bytes()


def test_blocks_cover_the_tokens_and_end_spans_at_documents(index):
    words = corpus.select_words(index.reader, Word2Vec(min_count=1), Running(), print)
    terms = index.reader.vocabulary.read_terms(words.term_ids[words.indices.argsort()]).to_pylist()
    (shard,) = index.reader.shards
    tokens, ends = [], set()
    for block in corpus.iter_blocks(shard, words, range(corpus.count_blocks(shard))):
        ends.update(len(tokens) + block.span_offsets[1:])
        tokens += [terms[word] for word in block.word_indices[block.tokens]]
    assert tokens == " ".join(make_texts()).split()
    assert ends == {*range(4, 6001, 4), *range(250, 6001, 250), 6001}


@pytest.mark.parametrize(
    "options", [{"boost": {"title": 4}}, {"ngrams": (1, 2)}, {"stop_words": ["the"]}, {"min_df": 2}], ids=str
)
def test_counts_are_occurrences_in_the_text(tmp_path, options):
    table = pa.table({"title": ["once twice", "the dog"], "text": ["dog the dog", "twice solo solo"]})
    index = streamidx.build(table, tmp_path / "index", text_column=["title", "text"], **options)
    result = streamidx.train_word2vec(index, tmp_path / "v.bin", min_count=2)
    expected = {"dog": 3, "solo": 2, "twice": 2} | ({} if "stop_words" in options else {"the": 2})
    assert dict(zip(result.terms, result.counts, strict=True)) == expected


def test_the_refusal_names_settings_that_fit(tmp_path):
    text = " ".join(f"w{i} " * (1 + (i < 7500) + (i < 20)) for i in range(8000))
    index = streamidx.build(streamidx.texts([text]), tmp_path / "index")
    options = {"dimensions": 10_000, "min_count": 1, "memory": "512MB"}
    with pytest.raises(LimitError, match=r"8,000 words.*640MB.*min.count.3, which keeps 20 words"):
        streamidx.train_word2vec(index, tmp_path / "v.bin", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["index"]
    assert len(streamidx.train_word2vec(index, tmp_path / "v.bin", **options | {"min_count": 3}).terms) == 20


@pytest.mark.parametrize("algorithm", ["skipgram", "cbow"])
@pytest.mark.parametrize("options", [{}, {"window": 50, "negative": 20}], ids=str)
def test_repetitive_text_does_not_diverge(tmp_path, algorithm, options):
    index = streamidx.build(
        streamidx.texts(["zero " * 2000 + "one two " * 500 + "zero one " * 500]), tmp_path / "index"
    )
    result = streamidx.train_word2vec(index, tmp_path / "v.bin", algorithm=algorithm, **OPTIONS | options)
    assert abs(result.vectors).max() < 20


def test_whitespace_in_a_term_becomes_an_underscore(tmp_path):
    index = streamidx.build(streamidx.texts(["a b,c\nd,a b,c\nd,a_b"]), tmp_path / "index", token_pattern="[^,]+")
    result = streamidx.train_word2vec(index, tmp_path / "v.txt", min_count=2)
    assert KeyedVectors.load_word2vec_format(result.path).index_to_key == ["a_b", "c_d"]
    with pytest.raises(InputError, match="'a_b'"):
        streamidx.train_word2vec(index, tmp_path / "other.txt", min_count=1)


def test_bad_input_is_refused(index, tmp_path):
    (existing := tmp_path / "existing.bin").write_text("kept")
    with pytest.raises(StorageError, match="exists"):
        streamidx.train_word2vec(index, existing)
    with pytest.raises(OptionError, match=r"\.bin or \.txt"):
        streamidx.train_word2vec(index, tmp_path / "v.gz")
    with pytest.raises(OptionError, match="at most 10,000"):
        streamidx.train_word2vec(index, tmp_path / "v.bin", window=10**20)
    with pytest.raises(InputError, match="at least 2 words"):
        streamidx.train_word2vec(index, tmp_path / "v.bin", min_count=10**20)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]
    without_positions = streamidx.build(streamidx.texts(["a b"]), tmp_path / "index", positions=False)
    with pytest.raises(OptionError, match="positions"):
        streamidx.train_word2vec(without_positions, tmp_path / "v.bin")


def test_the_command_prints_nearest_words(index, tmp_path, command):
    arguments = "--dimensions", 12, "--sample", 0, "--workers", 1
    status, stdout, stderr = command("word2vec", index.path, "-o", tmp_path / "v.txt", *arguments)
    assert status == 0 and "Wrote 24 words in 12 dimensions" in stderr
    assert [len(set(re.findall(r"(\w+)\d", line))) for line in stdout.splitlines()] == [1] * 5
