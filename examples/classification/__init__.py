"""Classify or rate long documents. Files are CSV or JSON Lines.

python -m examples.classification --train train.csv --eval test.csv --out classifier
python -m examples.classification --model classifier --predict new.csv predictions.jsonl
"""

import argparse
import collections
import functools
import itertools
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torchmetrics import functional as metrics
from transformers import AutoConfig, AutoModelForSequenceClassification, EvalPrediction, Trainer

import lfattn
from examples.classification import labels
from examples.classification.labels import MULTI, PROBLEM_TYPES, REGRESSION, SINGLE
from examples.common import command, encoder, head
from examples.common.tables import read_table
from examples.common.training import last_checkpoint, outputs, train

_REPORTS = {
    SINGLE: "Accuracy {eval_accuracy:.1%}, macro F1 {eval_f1:.1%},",
    MULTI: "Accuracy {eval_accuracy:.1%} (all classes right), macro F1 {eval_f1:.1%}, "
    "micro F1 {eval_micro_f1:.1%},",
    REGRESSION: "RMSE {eval_rmse:.4g}, Pearson's r {eval_pearson:.3f},",
}


def fit_head(model: Any, options: argparse.Namespace, table: Dataset | None) -> str:
    """Sets the model's classes from `table`, the file that it trains on."""
    column, problem = options.label_column, options.problem_type
    if options.resume and options.train and (saved := last_checkpoint(options.out)[1]):
        head.fit(model, head.classes_of(AutoConfig.from_pretrained(saved)), 0)  # its rows follow
    if table and not problem:
        problem = labels.problem_in(table[column], model.config)
    problem = problem or labels.problem_of(model.config)
    classes = list(map(labels.class_name, head.classes_of(model.config)))
    kept = len(classes)
    if not table:
        if problem != MULTI and (problem == REGRESSION) != (kept == 1):
            raise ValueError(f"{options.model} has {kept} outputs. For {problem}, pass --train.")
    elif problem == REGRESSION:
        classes, kept = [column], int(kept == 1)
    else:
        found = labels.classes_in(table, column, problem)
        # A single output is a score, whatever its name.
        classes, kept = head.keeping(classes if kept > 1 else [], found)
        if len(classes) < 2:
            raise ValueError(f"{options.train}: {column!r} holds only {found}. Give two classes.")
    head.fit(model, classes, kept)
    model.config.problem_type = PROBLEM_TYPES[problem]
    return str(problem)


def encode(texts: list[str], tokenizer: Any) -> Dataset:
    def one(row: dict[str, str]) -> dict[str, Any]:
        tokens = tokenizer(row["text"], truncation=True)
        return {**tokens, "cut": bool(tokens.encodings[0].overflowing)}

    return Dataset.from_dict({"text": texts}).map(one, remove_columns="text", desc="Tokenizing")


def _cuts(data: Dataset, tokenizer: Any) -> str:
    if not (count := sum(data["cut"])):
        return f"all {len(data)} documents are read whole"
    return f"{count} of {len(data)} documents are cut to {tokenizer.model_max_length} tokens"


def measure(problem: str, found: EvalPrediction) -> dict[str, float]:
    logits, true = torch.as_tensor(found.predictions), torch.as_tensor(found.label_ids)
    if problem == REGRESSION:
        pair = logits.flatten(), true.flatten()
        result = {"rmse": metrics.mean_squared_error(*pair, squared=False)}
        result["pearson"] = metrics.pearson_corrcoef(*pair)
    elif problem == MULTI:
        pair = (logits > 0).long(), true.long()
        f1 = functools.partial(metrics.f1_score, *pair, "multilabel", num_labels=true.shape[1])
        used = (pair[0] | pair[1]).any(0)  # a class that no row has or gets is no mistake
        result = {"accuracy": (pair[0] == pair[1]).all(1).double().mean()}
        result |= {"f1": f1(average="none")[used].mean(), "micro_f1": f1(average="micro")}
    else:
        pair, count = (logits.argmax(1), true), logits.shape[1]
        result = {"accuracy": (pair[0] == pair[1]).double().mean()}
        result["f1"] = metrics.f1_score(*pair, "multiclass", num_classes=count, average="macro")
    return {name: float(x) for name, x in result.items()}


def prediction(problem: str, classes: list[str], logits: Tensor) -> dict[str, Any]:
    if problem == REGRESSION:
        return {"score": float(logits)}
    scores = logits.sigmoid() if problem == MULTI else logits.softmax(0)
    named = dict(zip(classes, scores.tolist(), strict=True))
    if problem == MULTI:
        return {"labels": [name for name, x in named.items() if x > 0.5], "scores": named}
    return {"label": classes[int(scores.argmax())], "score": float(scores.max()), "scores": named}


def main(arguments: list[str] | None = None) -> float | None:
    """Returns the accuracy on --eval, or for regression the RMSE."""
    parser = command.parser_for(__doc__)
    encoder.declare(parser, "FacebookAI/roberta-base")
    parser.add_argument("--text-column", default="text")
    parser.add_argument("--label-column", default="label")
    parser.add_argument("--problem-type", choices=PROBLEM_TYPES, help="default: as the labels look")
    parser.add_argument(
        "--pooling",
        choices=("first", "mean"),
        help="which tokens the head reads (default: their mean, unless it is trained already)",
    )
    options, training = command.parse(parser, arguments, batch=2)
    encoder.use_trained(options)
    text, label = options.text_column, options.label_column
    tables = {
        path: read_table(path, options.encoding, [text, label], lists=[label])
        for path in (options.eval, options.train)
        if path
    }
    new = options.predict and read_table(options.predict[0], options.encoding, [text], ["id"])
    model, tokenizer = encoder.load(
        options, AutoModelForSequenceClassification, "first", needs_head=not options.train
    )
    problem = fit_head(model, options, tables.get(options.train))
    classes = list(model.config.id2label.values())
    encoded, notices = {}, [f"Reading the labels as {problem}: see --problem-type."]
    if lfattn.describe(model).pooling == "mean":
        notices.append("The head reads the mean of a document's tokens: see --pooling.")
    for path, table in tables.items():
        targets = labels.targets(table, label, problem, classes)
        data = encoded[path] = encode(list(table[text]), tokenizer).add_column("labels", targets)
        counts = collections.Counter(itertools.chain(*labels.names_in(table, label, problem)))
        held = dict(sorted(counts.items()))
        notices.append(
            f"{path}: {[min(targets), max(targets)] if problem == REGRESSION else held}; "
            + _cuts(data, tokenizer)
        )
        meant = head.meant(classes, held) if problem != REGRESSION else {}
        notices += [f"{path}: {x!r} is the model's {y!r}." for x, y in meant.items() if x != y]
    trainer = Trainer(
        model,
        training,
        train_dataset=encoded.get(options.train),
        eval_dataset=encoded.get(options.eval),
        processing_class=tokenizer,
        compute_metrics=functools.partial(measure, problem),
    )
    say = trainer.accelerator.print
    say(*notices, sep="\n")
    if options.train:
        train(trainer)
    if new:
        data = encode(list(new[text]), tokenizer)
        logits = torch.as_tensor(outputs(trainer, data))
        lines = [
            command.row_of(at, name) | prediction(problem, classes, x) | {"cut": cut}
            for at, (name, x, cut) in enumerate(zip(new["id"], logits, data["cut"], strict=True))
        ]
        command.write_predictions(trainer, options.predict[1], lines)
        say(f"{options.predict[0]}: {_cuts(data, tokenizer)}")
    if not options.eval:
        return None
    result = trainer.evaluate()
    say(_REPORTS[problem].format(**result), f"on {len(encoded[options.eval])} documents")
    return result["eval_rmse" if problem == REGRESSION else "eval_accuracy"]
