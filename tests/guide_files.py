"""Small stand-ins for the files that a guide asks its reader to bring or to download."""

import json

import numpy as np
import onnx

import ndspark as nd


def for_searching_documents(folder):
    from tests.ml.hub import checkpoints  # It imports torch, which the other pages do not need.

    random = np.random.default_rng(0)
    words = ["".join(random.choice(list("abcdefghijklmnop"), 2)) for _ in range(100)]
    texts = [random.choice(words, random.integers(4, 16)) for _ in range(200)]
    (folder / "documents").mkdir()
    for number, text in enumerate(texts):
        (folder / "documents" / f"c++ {number}.txt").write_text(" ".join(text))
    questions = [
        {"id": number, "text": " ".join(text[:4]), "relevant": [f"c++ {number}.txt"]}
        for number, text in enumerate(texts[:30])
    ]
    (folder / "questions.jsonl").write_text("".join(json.dumps(one) + "\n" for one in questions))

    checkpoints.sentence_model(folder / "embedder")
    checkpoints.bert(folder / "reranker", num_labels=1)
    onnx.save(nd.export(folder / "embedder" / "model"), folder / "embedder.onnx")
    onnx.save(nd.export(folder / "reranker"), folder / "reranker.onnx")


BY_PAGE = {"search-documents.md": for_searching_documents}
