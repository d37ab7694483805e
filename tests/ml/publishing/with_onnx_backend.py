"""Embed texts with sentence-transformers' ONNX backend, in an environment that has Optimum.

Usage: with_onnx_backend.py JOBS RESULTS. JOBS is JSON that maps each folder to its texts.
"""

import json
import sys
from pathlib import Path

from sentence_transformers import SentenceTransformer

results = {}
for folder, texts in json.loads(Path(sys.argv[1]).read_text()).items():
    model = SentenceTransformer(folder, backend="onnx", device="cpu")
    results[folder] = {
        "embeddings": model.encode(texts, batch_size=8).tolist(),
        "queries": model.encode_query(texts).tolist(),
        "width": model.get_embedding_dimension(),
        "similarity": model.similarity_fn_name,
    }
Path(sys.argv[2]).write_text(json.dumps(results))
