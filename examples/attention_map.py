"""Draw what a reranker's first token, which is global, attends to along a long passage.

python -m examples.attention_map [--out attention.png]
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import lfattn

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTION = "Who designed the Ostrey lighthouse?"
FACT = "Clara Voss designed the Ostrey lighthouse."
FILLER = "The road runs north along the river, past farms and low hills. "


@torch.no_grad()
def draw(out: Path) -> str:
    """Returns the words around the passage's token that gets the most weight."""
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL)
    lfattn.patch(model, tokenizer=tokenizer)
    inputs = tokenizer(QUESTION, f"{FILLER * 70}{FACT} {FILLER * 30}", return_tensors="pt")

    attentions = model(**inputs, output_attentions=True).attentions  # each (1, heads, N, N)
    passage = torch.tensor([part == 1 for part in inputs.sequence_ids()])
    weights = torch.stack([layer[0, :, 0].mean(0) for layer in attentions]).mean(0)[passage]
    peak = int(weights.argmax())
    words: str = tokenizer.decode(inputs.input_ids[0, passage][max(peak - 5, 0) : peak + 6])

    figure = Figure(figsize=(9, 2.8), layout="constrained")
    axes = figure.subplots()
    axes.plot(weights, linewidth=0.8)
    axes.annotate(f"{words}  ", (peak, float(weights[peak])), ha="right", va="top")
    axes.set(title=QUESTION, xlabel="token of the passage", ylabel="mean weight from [CLS]")
    figure.savefig(out)
    return words


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("attention.png"))
    path = parser.parse_args(arguments).out
    print(f"Wrote {path}. The most weight goes to: {draw(path)}")


if __name__ == "__main__":
    main()
