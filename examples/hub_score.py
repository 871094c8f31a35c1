"""A stage that scores each document with a small model from the Hugging Face hub, and adds the column `hub_score`.

    tokenmill prepare ... --stage examples.hub_score:HubScore --where 'hub_score > 0'

It runs any BERT with one output, in NumPy, so that the workers need no PyTorch.
"""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from scipy.special import erf, softmax
from tokenizers import Tokenizer

# This model tells how well a text answers a question: above 0 it does. For FineWeb-Edu's grade from 0 to 5, use
# MODEL, QUESTION = "HuggingFaceFW/fineweb-edu-classifier", None
MODEL, QUESTION = "cross-encoder/ms-marco-MiniLM-L6-v2", "How does a water mill work?"
BATCH = 8


class HubScore:
    sets = ["hub_score"]

    def __init__(self) -> None:
        self.model = Bert(MODEL)
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self.tokenizer.enable_truncation(self.model.config["max_position_embeddings"])
        self.tokenizer.enable_padding()

    def __call__(self, documents) -> None:
        by_length = sorted(documents, key=lambda document: len(document.text))  # so that a batch has little padding
        for first in range(0, len(by_length), BATCH):
            batch = by_length[first : first + BATCH]
            texts = [document.text[:10_000] for document in batch]  # more than the model's tokens can hold
            encoded = self.tokenizer.encode_batch([(QUESTION, text) for text in texts] if QUESTION else texts)
            inputs = np.stack([(each.ids, each.type_ids, each.attention_mask) for each in encoded], axis=1)
            for document, score in zip(batch, self.model(*inputs), strict=True):
                document.columns["hub_score"] = round(float(score), 2)  # its last digits depend on the batch


class Bert:
    """transformers' `BertForSequenceClassification`. With PyTorch on the workers, use that in its place."""

    def __init__(self, name: str) -> None:
        self.config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
        self.weights = load_file(hf_hub_download(name, "model.safetensors"))
        if self.config["model_type"] != "bert" or len(self.weights["classifier.bias"]) != 1:
            raise ValueError(f"{name} is not a BERT with one output")

    def __call__(self, ids: np.ndarray, types: np.ndarray, mask: np.ndarray) -> np.ndarray:
        looked_up = {"word": ids, "token_type": types, "position": np.arange(ids.shape[1])}
        x = sum(self.weights[f"bert.embeddings.{name}_embeddings.weight"][rows] for name, rows in looked_up.items())
        x = self._normed(x, "bert.embeddings")
        for number in range(self.config["num_hidden_layers"]):
            layer = f"bert.encoder.layer.{number}"
            attended = self._attended(x, mask, f"{layer}.attention.self")
            x = self._normed(x + self._linear(attended, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
            wide = self._linear(x, f"{layer}.intermediate.dense")
            wide *= (1 + erf(wide / 2**0.5)) / 2
            x = self._normed(x + self._linear(wide, f"{layer}.output.dense"), f"{layer}.output")
        return self._linear(np.tanh(self._linear(x[:, 0], "bert.pooler.dense")), "classifier")[:, 0]

    def _attended(self, x: np.ndarray, mask: np.ndarray, name: str) -> np.ndarray:
        by_head = (*x.shape[:2], self.config["num_attention_heads"], -1)
        query, key, value = (
            self._linear(x, f"{name}.{part}").reshape(by_head).swapaxes(1, 2) for part in ("query", "key", "value")
        )
        scores = np.where(mask[:, None, None], query @ key.swapaxes(2, 3) / key.shape[-1] ** 0.5, -np.inf)
        return (softmax(scores, axis=-1) @ value).swapaxes(1, 2).reshape(x.shape)

    def _linear(self, x: np.ndarray, name: str) -> np.ndarray:
        return x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def _normed(self, x: np.ndarray, name: str) -> np.ndarray:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + self.config["layer_norm_eps"])
        return x * self.weights[f"{name}.LayerNorm.weight"] + self.weights[f"{name}.LayerNorm.bias"]
