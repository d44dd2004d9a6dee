"""Look up words in a real embedding table that is spread over two nodes. Needs `pip install huggingface-hub`.

Set GPUMUSTER_URL to use a running cluster. Otherwise one is simulated.
"""

import os

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import gpumuster as gm

KEY = "embeddings.word_embeddings.weight"
WORDS = {"king": 2332, "queen": 3035, "banana": 15212, "mango": 24792}

path = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")

with gm.connect() if "GPUMUSTER_URL" in os.environ else gm.local(nodes=2, gpus_per_node=1) as cluster:
    table = cluster.group(gpus=2, strategy="spread").load("words", path, key=KEY)
    print(table)
    vectors = table[list(WORDS.values())]

similarity = torch.cosine_similarity(vectors[:, None], vectors, dim=-1).fill_diagonal_(-1)
for word, nearest in zip(WORDS, similarity.argmax(1).tolist(), strict=True):
    print(f"{word} is nearest to {list(WORDS)[nearest]}")

with safe_open(path, "pt") as file:
    print("same as in the file:", torch.equal(vectors, file.get_tensor(KEY)[list(WORDS.values())]))
