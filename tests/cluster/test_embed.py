import numpy as np
import pyarrow as pa

import streamidx
from streamidx.indexer import embed
from tests.embeddings.test_models import STATIC_MODEL, TEXTS


def test_dask_workers_give_the_same_vectors(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(embed, "_STATIC_TASK_ROWS", 4)
    paths = [streamidx.build(pa.table({"text": TEXTS}), tmp_path / name).path for name in ("actual", "expected")]
    streamidx.embed_documents(paths[0], STATIC_MODEL, scheduler=cluster.address)
    streamidx.embed_documents(paths[1], STATIC_MODEL)
    np.testing.assert_array_equal(*(next(streamidx.open(path).vectors()) for path in paths))
