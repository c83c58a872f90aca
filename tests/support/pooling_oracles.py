"""What Transformers gives for two small real models."""

from functools import cache

import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "What is the capital of France?"
DOCUMENTS = ["Horses eat hay.", "Paris is the capital of France.", "Lyon lies on the Rhône, in France. " * 4]


@cache
def _load(kind, name):
    return AutoTokenizer.from_pretrained(name), kind.from_pretrained(name, dtype=torch.float32)


@torch.no_grad()
def expected_embeddings(texts, **tokenizing):
    tokenizer, model = _load(AutoModel, EMBEDDER)
    batch = tokenizer(texts, padding=True, return_tensors="pt", **tokenizing)
    return torch.nn.functional.normalize((model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1))


@torch.no_grad()
def expected_scores(queries, documents, **tokenizing):
    tokenizer, model = _load(AutoModelForSequenceClassification, RERANKER)
    return model(**tokenizer(queries, documents, padding=True, return_tensors="pt", **tokenizing)).logits[:, 0].tolist()


def assert_same_vectors(ours, expected):
    # For vectors of length 1, a cosine of 0.9999 is a distance of 0.014.
    assert torch.tensor(ours).shape == expected.shape
    assert (torch.tensor(ours) - expected).norm(dim=1).max() < 0.014
