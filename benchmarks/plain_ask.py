"""The peer of `ask`: a script that loads only the text tower, and image embeddings that were saved as arrays.

Its arguments are the directory of those arrays, the comma-separated answers, and the models.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from transformers import AutoTokenizer, SiglipTextModel

directory, answers, models = Path(sys.argv[1]), sys.argv[2].split(","), sys.argv[3:]
labels, shares_by_model = pd.read_parquet(directory / "labels.parquet"), {}
for model in models:
    tower = SiglipTextModel.from_pretrained(model, local_files_only=True)
    tokenizer = AutoTokenizer.from_pretrained(model, local_files_only=True)
    texts = [f"a photo of the {answer}." for answer in answers]
    tokens = tokenizer(texts, padding="max_length", max_length=64, return_tensors="pt")["input_ids"]
    with torch.inference_mode():
        vectors = torch.cat([tower(batch).pooler_output for batch in tokens.split(16)])
    cosines = np.load(directory / f"{Path(model).name}.npy") @ torch.nn.functional.normalize(vectors).numpy().T
    predictions = pd.Series(np.array(answers)[cosines.argmax(axis=1)], name="answer")
    shares_by_model[model] = 100 * predictions.groupby(labels["group"]).value_counts(normalize=True)
print(pd.concat(shares_by_model, names=["model"]).rename("percent").to_csv())
