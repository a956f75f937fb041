"""Tag the words of whole documents. Files have a word and its tag on each line.

python -m examples.tagging --train train.conll --eval test.conll --out tagger
python -m examples.tagging --model tagger --predict words.txt entities.jsonl
"""

import bisect
import itertools
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from datasets import Dataset
from torchmetrics.functional import f1_score
from transformers import (
    AutoModelForTokenClassification,
    DataCollatorForTokenClassification,
    Trainer,
)

from examples.common import command, encoder, head
from examples.common.training import outputs, train
from examples.tagging import files
from examples.tagging.files import Document

IGNORED = -100  # transformers' label for a token with no loss
_Guess = tuple[str, float]  # a word's tag, and its probability


def passes(document: Document, tokenizer: Any, overlap: int) -> Iterator[dict[str, Any]]:
    """One row for each pass over the document. "words" numbers each word's first token."""
    # Joined, since some tokenizers need the space before a word. One that they drop, such as a
    # soft hyphen, still needs a token.
    words = [x if x.isascii() or tokenizer.tokenize(x) else "?" for x in document.words]
    starts = [0, *itertools.accumulate(len(word) + 1 for word in words)]
    encoded = tokenizer(
        [" ".join(words)], truncation=True, stride=overlap, return_overflowing_tokens=True
    )
    for at, chunk in enumerate(encoded.encodings):
        numbers, last = [], -1
        for part, (start, end) in zip(chunk.sequence_ids, chunk.offsets, strict=True):
            # A space belongs to the word after it.
            word = last if part is None else bisect.bisect(starts, max(start + 1, end)) - 1
            is_cut = at > 0 and last < 0 and start > starts[word]
            numbers.append(word if word != last and not is_cut else IGNORED)
            last = word
        yield {name: encoded[name][at] for name in tokenizer.model_input_names} | {"words": numbers}


def tag(trainer: Trainer, documents: list[Document], overlap: int) -> list[list[_Guess]]:
    """A word in two chunks takes its tag from the one in which it lies further from the ends."""
    config: Any = getattr(trainer.model, "config", None)
    rows: list[dict[str, Any]] = [
        row | {"document": at}
        for at, document in enumerate(documents)
        for row in passes(document, trainer.processing_class, overlap)
    ]
    logits = torch.as_tensor(outputs(trainer, Dataset.from_list(rows)))
    best: list[list[tuple[int, str, float]]] = [[(-1, "O", 0.0)] * len(x.words) for x in documents]
    for row, own in zip(rows, logits, strict=True):
        scores, classes = (x.tolist() for x in own.softmax(1).max(1))
        for at, word in enumerate(row["words"]):
            if word != IGNORED:
                guess = min(at, len(row["words"]) - at), config.id2label[classes[at]], scores[at]
                best[row["document"]][word] = max(best[row["document"]][word], guess)
    return [[guess[1:] for guess in words] for words in best]


def predictions(at: int, document: Document, guesses: list[_Guess], whole: bool) -> Iterator[Any]:
    """A line for each entity if `whole`, and else for each word."""
    tags = [name for name, _ in guesses]
    spans = document.entities(tags) if whole else ((i, i + 1, x) for i, x in enumerate(tags))
    for start, end, label in spans:
        found = {"row": at, "line": document.lines[start], "start": start, "end": end}
        score = statistics.fmean(x for _, x in guesses[start:end])
        yield found | {"text": " ".join(document.words[start:end]), "label": label, "score": score}


def measure(documents: list[Document], tags: list[list[str]], whole: bool) -> tuple[float, float]:
    """Accuracy over words, and F1: over entities if `whole`, and else the mean over tags."""
    sides = tags, [x.tags for x in documents]
    # A word is right if its type is, since one side may be in IO and the other in BIO.
    types = [[x[2 * whole :] for words in side for x in words] for side in sides]
    numbers = {name: at for at, name in enumerate({*types[0], *types[1]})}
    guessed, true = (torch.tensor([numbers[x] for x in side]) for side in types)
    accuracy = float((guessed == true).double().mean())
    if not whole:
        count = max(len(numbers), 2)
        return accuracy, float(f1_score(guessed, true, "multiclass", 0.5, count, average="macro"))
    a, b = (
        {(at, *x) for at, document in enumerate(documents) for x in document.entities(side[at])}
        for side in sides
    )
    return accuracy, 2 * len(a & b) / max(len(a) + len(b), 1)


def _tags_in(documents: list[Document]) -> list[str]:
    return sorted({name for document in documents for name in document.tags})


def main(arguments: list[str] | None = None) -> tuple[float, float] | None:
    """Returns accuracy and F1 on --eval."""
    parser = command.parser_for(__doc__)
    encoder.declare(parser, "FacebookAI/roberta-base")
    parser.add_argument("--overlap", type=int, default=128, help="tokens that two chunks share")
    parser.add_argument("--word-column", type=int, default=1, help="counted from 1")
    parser.add_argument("--tag-column", type=int, default=0, help="default: the last")
    options, training = command.parse(parser, arguments, batch=2)
    if options.word_column < 1 or options.tag_column < 0:
        parser.error("--word-column and --tag-column count from 1")
    if training.eval_strategy != "no":
        parser.error("this recipe evaluates after training only: leave --eval-strategy out")
    encoder.use_trained(options)
    layout = options.encoding, options.word_column
    lessons, held_out = (
        files.read(path, *layout, options.tag_column) if path else []
        for path in (options.train, options.eval)
    )
    new = options.predict and files.read(options.predict[0], *layout, None)
    model, tokenizer = encoder.load(
        options, AutoModelForTokenClassification, "none", needs_head=not options.train
    )
    if not 0 <= options.overlap < tokenizer.model_max_length - 2:
        raise ValueError(f"--overlap must be from 0 to {tokenizer.model_max_length - 3}.")
    classes = head.classes_of(model.config)
    if lessons:
        classes, kept = head.keeping(classes, _tags_in(lessons))
        head.fit(model, classes, kept)
    for documents in (lessons, held_out):
        meant = head.meant(classes, _tags_in(documents))
        for document in documents:
            document.tags = [meant[name] for name in document.tags]
    whole = files.mark_entities(classes)
    known = {name[2 * whole :] for name in classes}  # IO tags may stand for a model's BIO
    unknown = [name for name in _tags_in(held_out) if name[2 * whole :] not in known]
    if unknown and set(_tags_in(held_out)) <= {"O", *unknown}:
        raise ValueError(f"{options.eval} has the tags {unknown}, and the model has {classes}.")
    if held_out and whole != files.mark_entities(_tags_in(held_out)):
        raise ValueError(f"Only one of {options.eval} and the model has tags such as B-PER.")

    collator = DataCollatorForTokenClassification(tokenizer)
    trainer = Trainer(model, training, data_collator=collator, processing_class=tokenizer)
    say = trainer.accelerator.print
    if unknown:
        say(f"{options.eval} has the tags {unknown}, which the model can't give.")
    if lessons:
        rows = {name: at for at, name in enumerate(classes)}
        trainer.train_dataset = data = Dataset.from_list(
            [
                row | {"labels": [at if at < 0 else rows[x.tags[at]] for at in row["words"]]}
                for x in lessons
                for row in passes(x, tokenizer, options.overlap)
            ]
        )
        say(f"{options.train}: {len(lessons)} documents in {len(data)} passes")
        train(trainer)
    if new:
        found = zip(itertools.count(), new, tag(trainer, new, options.overlap))
        lines = [line for one in found for line in predictions(*one, whole)]
        command.write_predictions(trainer, options.predict[1], lines)
    if not held_out:
        return None
    tags = [[name for name, _ in x] for x in tag(trainer, held_out, options.overlap)]
    accuracy, f1 = measure(held_out, tags, whole)
    say(
        f"{'Entity' if whole else 'Macro'} F1 {f1:.1%}, accuracy {accuracy:.1%}, on "
        f"{sum(map(len, tags))} words in {len(held_out)} documents"
    )
    return accuracy, f1
