"""Sentence embeddings with another adapter on each row. It needs sentence-transformers.

python examples/embeddings.py [PEFT_FOLDER PEFT_FOLDER]
"""

import sys

import torch
from sentence_transformers import SentenceTransformer

import ctx2lora


def random_adapter() -> ctx2lora.Adapter:
    """It stands in for a trained one, so that the example runs without files."""
    tensors = {}
    for layer in range(6):
        path = f"encoder.layer.{layer}.attention.self.value"
        tensors[f"{path}.lora_A.weight"] = torch.randn(8, 384) / 20
        tensors[f"{path}.lora_B.weight"] = torch.randn(384, 8) / 20
    return ctx2lora.Adapter.from_state_dict(tensors, {"r": 8, "lora_alpha": 16})


encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").eval()
model = ctx2lora.MultiLoraModel(encoder[0].auto_model)
sources = [*map(ctx2lora.Adapter.load, sys.argv[1:])] or [random_adapter(), random_adapter()]
for name, source in zip(("legal", "medical"), sources, strict=True):
    model.load_adapter(source, name)

texts = ["The court dismissed the appeal.", "Take one tablet a day with food.", "It rains."]

# One name serves any call.
with model.using("legal"):
    all_legal = encoder.encode(texts, convert_to_tensor=True)

# A list is for the rows of the forward pass. `encode` sorts its texts by length and cuts them into
# batches, so we tokenize and run the batch ourselves.
features = encoder.preprocess(texts)
features = {k: v.to(encoder.device) if torch.is_tensor(v) else v for k, v in features.items()}
with model.using(["legal", "medical", None]):
    embeddings = encoder(features)["sentence_embedding"]

for text, similarity in zip(texts, torch.cosine_similarity(embeddings, all_legal), strict=True):
    print(f"{similarity:.3f} to its legal embedding: {text}")
