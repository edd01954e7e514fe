"""Calls every public function. test_signatures.py checks it with `mypy --strict`, and never runs it."""

from pathlib import Path
from typing import assert_type

import streamidx

index = streamidx.build("rows.csv", "index", text_column=["title", "body"], ngrams=(1, 2), memory="2GB", progress=True)
assert_type(index, streamidx.Index)
assert_type(streamidx.open(Path("index")), streamidx.Index)
assert_type(streamidx.append("index", streamidx.texts(["a"]), on_error="skip", progress=print).added, int)
assert_type(streamidx.delete("index", match="otter", where="year > 2020").missing_ids, list[str])
assert_type(streamidx.reweigh("index", tf="log", min_df=None).renumbered, bool)
assert_type(streamidx.compile_kernels(workers=2).name, str)
assert_type(streamidx.upgrade_index("index", workers=2).changed, bool)
assert_type(streamidx.merge(["a", "b"], "c", overwrite=True), streamidx.Index)
assert_type(streamidx.export(index, "matrix.npz"), list[Path])
assert_type(streamidx.check("index"), list[str])
assert_type(streamidx.remove_duplicates(index, "kept.parquet", threshold=0.9).removed, int)
assert_type(streamidx.measure_overlap(index, "overlap.parquet", against="test.csv", ngram=13).overlapping, int)
assert_type(index.search("otter", k=3, scoring="bm25", k1=1.2, require="river"), list[streamidx.Hit])
assert_type(index.count_matches("otter", exclude=["elk"]), int)
streamidx.keywords(index, by="year")
assert_type(streamidx.neighbors(index, "pairs.parquet", min_score=0.9).pairs, int)
assert_type(streamidx.export_documents(index, "rows.jsonl", match="otter"), int)
streamidx.neighbors(index, columns="text")
streamidx.lsa(index, "lsa", components=2, center=True)
streamidx.open_lsa("lsa")
streamidx.train_word2vec(index, "vectors.txt", algorithm="cbow", dimensions=50)
streamidx.embed_documents("index", model="model", workers=1)
streamidx.info("index")
