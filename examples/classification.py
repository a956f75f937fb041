"""Classify long documents, with the first token global. Files are CSV or JSON Lines.

python -m examples.classification --train train.csv --eval test.csv --out classifier
"""

import collections
import contextlib
import re
import unicodedata
from decimal import Decimal
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModelForSequenceClassification, EvalPrediction, Trainer

from examples.common import command, encoder
from examples.common.tables import read_table
from examples.common.training import train

NO_VALUE = re.compile(r"NaN|nan|#N/A|#[A-Z/0]+[!?]")  # as pandas and spreadsheets write it


def class_name(label: str) -> str:
    """Without the differences that can't be seen, or that programs make."""
    visible = "".join(x for x in label if unicodedata.category(x) != "Cf")
    name = " ".join(unicodedata.normalize("NFC", visible).split())
    return re.sub(r"^(-?\d+)\.0+$", r"\1", name)  # pandas writes 1.0 in a column that had gaps


def likely_meaning(name: str) -> str:
    """Names that agree in this may be one class or two, so we don't guess."""
    plain = unicodedata.normalize("NFKC", name).casefold().strip("\"'").rstrip(".")
    with contextlib.suppress(ArithmeticError):
        return str(Decimal(plain.replace(",", ".")).normalize())
    return plain


def classes_in(table: Dataset, column: str) -> list[str]:
    spellings: dict[str, str] = {}
    for label, place in zip(map(class_name, table[column]), table["place"], strict=True):
        if NO_VALUE.fullmatch(label):
            raise ValueError(f"{place}: label {label!r} stands for no value. Give it a class.")
        if (other := spellings.setdefault(likely_meaning(label), label)) != label:
            raise ValueError(f"{place}: label {label!r} was {other!r} before. Spell it one way.")
    if len(spellings) < 2:
        raise ValueError(f"{place}: every {column!r} up to here is {label!r}. Give two classes.")
    return sorted(spellings.values())


def encode(table: Dataset, text: str, label: str, tokenizer: Any, classes: list[str]) -> Dataset:
    names = list(map(class_name, classes))  # a saved model's may be spelled otherwise

    def one(row: dict[str, str]) -> dict[str, Any]:
        if (name := class_name(row[label])) not in names:
            raise ValueError(f"{row['place']}: label {name!r} is not one of {classes}.")
        tokens = tokenizer(row[text], truncation=True)
        cut = bool(tokens.encodings[0].overflowing)
        return {**tokens, "labels": names.index(name), "cut": cut}

    return table.map(one, remove_columns=table.column_names, desc="Tokenizing")


def accuracy(found: EvalPrediction) -> dict[str, float]:
    right = torch.as_tensor(found.predictions).argmax(1) == torch.as_tensor(found.label_ids)
    return {"accuracy": float(right.double().mean())}


def main(arguments: list[str] | None = None) -> float:
    parser = command.parser_for(__doc__)
    encoder.declare(parser, "FacebookAI/roberta-base")
    parser.add_argument("--text-column", default="text")
    parser.add_argument("--label-column", default="label")
    options, training = command.parse(parser, arguments, batch=2)
    encoder.use_trained(options)
    columns = options.text_column, options.label_column
    paths = [options.eval, options.train] if options.train else [options.eval]
    tables = [read_table(path, options.encoding, columns) for path in paths]
    if options.train:
        classes = classes_in(tables[1], options.label_column)
    else:
        names = AutoConfig.from_pretrained(options.model).id2label
        classes = [names[index] for index in range(len(names))]
    model, tokenizer = encoder.load(
        options,
        AutoModelForSequenceClassification,
        "first",
        ignore_mismatched_sizes=bool(options.train),  # a head for other classes starts anew
        id2label=dict(enumerate(classes)),
        label2id={name: index for index, name in enumerate(classes)},
    )
    encoded = [encode(table, *columns, tokenizer, classes) for table in tables]
    trainer = Trainer(
        model,
        training,
        train_dataset=encoded[1] if options.train else None,
        eval_dataset=encoded[0],
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )
    for path, data in zip(paths, encoded, strict=True):
        counts = collections.Counter(classes[index] for index in data["labels"])
        trainer.accelerator.print(
            f"{path}: {dict(sorted(counts.items()))}; {sum(data['cut'])} of {len(data)} documents "
            f"are cut to {tokenizer.model_max_length} tokens"
        )
    if options.train:
        train(trainer)
    result = trainer.evaluate()["eval_accuracy"]
    trainer.accelerator.print(f"Accuracy {result:.1%} on {len(encoded[0])} documents")
    return result


if __name__ == "__main__":
    with command.reporting_errors():
        main()
