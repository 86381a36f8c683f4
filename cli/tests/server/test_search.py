"""Embeddings and reranking, with the models that are made for them."""

import json
from typing import Any

import openai
import pytest
from servers import PROJECT, Server

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
# What transformers gives.
REFERENCE = json.loads((PROJECT / "tests/fixtures/minilm.json").read_text())


def test_an_encoder_embeds_in_its_own_way_and_writes_no_text() -> None:
    reference = REFERENCE[EMBEDDER]
    with Server(model=EMBEDDER) as server:
        embedded = server.client.embeddings.create(model=EMBEDDER, input=reference["texts"], encoding_format="float")
        for entry, expected in zip(embedded.data, reference["embeddings"], strict=True):
            assert entry.embedding == pytest.approx(expected, abs=2e-4)
        with pytest.raises(openai.BadRequestError, match="too long") as refusal:
            server.client.embeddings.create(model=EMBEDDER, input="wolf " * 300)
        assert refusal.value.code == "context_length_exceeded"
        cut = server.post("/v1/embeddings", {"input": "wolf " * 300, "truncate": True})
        assert cut["usage"]["prompt_tokens"] == 256
        with pytest.raises(openai.BadRequestError, match="cannot generate"):
            server.client.chat.completions.create(model=EMBEDDER, messages=[{"role": "user", "content": "Hi"}])
        refusal = server.ask("/v1/rerank", {"query": "a", "documents": ["b"]})
        assert refusal.status == 400 and "not a reranker" in refusal.text


def test_rerank_sorts_the_documents() -> None:
    reference = REFERENCE[RERANKER]
    documents, scores = reference["documents"], reference["relevance"][0]
    order = sorted(range(len(documents)), key=lambda index: -scores[index])
    request = {"query": reference["queries"][0], "documents": documents}
    with Server(model=RERANKER) as server:

        def rerank(**more: Any) -> Any:
            return json.loads(server.ask("/v1/rerank", request | more).text)

        answer = rerank()
        assert answer["results"] == [
            {"index": index, "relevance_score": pytest.approx(scores[index], abs=1e-3)} for index in order
        ]
        assert answer["usage"]["total_tokens"] > 10 * len(documents)
        best = rerank(top_n=2, return_documents=True, documents=[{"text": text} for text in documents])["results"]
        assert [result["document"]["text"] for result in best] == [documents[index] for index in order[:2]]
        assert len(rerank(top_n=99, documents=["wolf " * 600], truncate=True)["results"]) == 1

        refused: list[tuple[dict[str, Any], str]] = [
            ({"documents": ["a", "wolf " * 600]}, "document 1 is too long"),
            ({"documents": []}, "documents is empty"),
            ({"documents": [1]}, "expected a string"),
            ({"query": None}, "query is missing"),
            ({"top_n": 0}, "top_n"),
        ]
        for change, cause in refused:
            refusal = server.ask("/v1/rerank", request | change)
            assert refusal.status == 400 and cause in refusal.text
