"""Answer questions over whole documents in one pass, with the question's tokens global.

python -m examples.question_answering --eval test.jsonl [--train train.jsonl --out reader]

Files are CSV or JSON Lines with the columns question, context and answer. For training,
answer_start picks among several occurrences. A document too long for one pass is read in
overlapping chunks, so --stock --length 384 is the usual method.
"""

import collections
import json
import re
import string
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import AutoModelForQuestionAnswering, DataCollatorWithPadding, Trainer

import lfattn
from examples.common import command, encoder
from examples.common.tables import AS_WRITTEN, read_table
from examples.common.text import with_plain_newlines
from examples.common.training import train

COLUMNS = ("question", "context", "answer")
LONGEST_ANSWER = 30  # tokens


def answer_range(row: dict[str, str]) -> tuple[int, int]:
    context, answer = row["context"], row["answer"].strip()
    as_words = re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", context)
    first = as_words.start() if as_words else context.find(answer)
    if first < 0:
        raise ValueError(f"{row['place']}: the context doesn't have {answer!r} anywhere.")
    if not (given := row["answer_start"].strip()):
        return first, first + len(answer)
    for start in meant_by(given, row):
        if found := re.compile(rf"\s*({re.escape(answer)})").match(context, start):
            return found.span(1)
    raise ValueError(
        f"{row['place']}: the context doesn't have {answer!r} at answer_start {given}, but at "
        f"{first}. Count characters from 0, or leave answer_start empty."
    )


def meant_by(given: str, row: dict[str, str]) -> list[int]:
    """It counts in the cell as written, or from before that gained \\r's or leading spaces."""
    try:
        number = float(given)  # pandas writes 7.0 in a column that has gaps
    except ValueError:
        return []
    if not (0 <= number < 2**31 and number.is_integer()):
        return []
    context, offset = row["context"], int(number)
    written = row.get("context" + AS_WRITTEN) or context
    as_written = len(context) - len(with_plain_newlines(written[offset:]))
    return [max(as_written, 0), offset, offset + len(context) - len(context.lstrip(" "))]


def passes(table: Dataset, tokenizer: Any, overlap: int, labelled: bool) -> Dataset:
    """One row for each pass of the model over a document."""
    rows = []
    for index, row in enumerate(table.to_list()):
        question = row["question"].strip()
        room = tokenizer.model_max_length - len(tokenizer(question, "").input_ids) - 2
        if room <= overlap:
            raise ValueError(
                f"{row['place']}: the question leaves {room} tokens for the document, and "
                f"--overlap is {overlap}. Raise --length, or lower --overlap."
            )
        encoded = tokenizer(
            question,
            row["context"],
            truncation="only_second",
            stride=overlap,
            return_overflowing_tokens=True,
        )
        answer = answer_range(row) if labelled else None
        for at, is_global in enumerate(lfattn.question_mask(encoded)):
            chunk = encoded.encodings[at]
            places = [i for i, part in enumerate(chunk.sequence_ids) if part == 1]
            one = {name: encoded[name][at] for name in tokenizer.model_input_names}
            one.update(global_attention_mask=is_global, document=index)
            one.update(first=places[0], offsets=[chunk.offsets[i] for i in places])
            if answer:
                start, end = answer
                inside = [
                    i for i in places if start < chunk.offsets[i][1] and chunk.offsets[i][0] < end
                ]
                whole = inside and one["offsets"][0][0] <= start and end <= one["offsets"][-1][1]
                # As in SQuAD, a chunk without the answer points at its first token.
                one["start_positions"] = inside[0] if whole else 0
                one["end_positions"] = inside[-1] if whole else 0
            rows.append(one)
    return Dataset.from_list(rows)


def best_span(starts: Tensor, ends: Tensor) -> tuple[float, int, int]:
    """Its score, and its first and last token."""
    padded = torch.nn.functional.pad(ends, (0, LONGEST_ANSWER - 1), value=-torch.inf)
    scores = starts[:, None] + padded.unfold(0, LONGEST_ANSWER, 1)
    first, extra = divmod(int(scores.argmax()), LONGEST_ANSWER)
    return float(scores.max()), first, first + extra


def best_answers(table: Dataset, chunks: Dataset, starts: Tensor, ends: Tensor) -> list[str]:
    found = collections.defaultdict(list)
    for chunk, start, end in zip(chunks.to_list(), starts, ends, strict=True):
        offsets, index = chunk["offsets"], chunk["document"]
        context = slice(chunk["first"], chunk["first"] + len(offsets))
        score, first, last = best_span(start[context], end[context])
        found[index].append((score, offsets[first][0], offsets[last][1]))
    return [text[slice(*max(found[index])[1:])] for index, text in enumerate(table["context"])]


def words(text: str) -> list[str]:
    """As SQuAD compares answers: without case, punctuation or articles."""
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def scores(guess: str, truth: str) -> tuple[float, float]:
    """Exact match and F1."""
    a, b = words(guess), words(truth)
    shared = sum((collections.Counter(a) & collections.Counter(b)).values())
    return float(a == b), 2 * shared / (len(a) + len(b)) if a and b else float(a == b)


def main(arguments: list[str] | None = None) -> tuple[float, float]:
    parser = command.parser_for(__doc__)
    encoder.declare(parser, "distilbert/distilbert-base-cased-distilled-squad")
    parser.add_argument("--overlap", type=int, default=128, help="tokens that two chunks share")
    options, training = command.parse(parser, arguments, batch=2)
    encoder.use_trained(options)
    table = read_table(options.eval, options.encoding, COLUMNS)
    model, tokenizer = encoder.load(options, AutoModelForQuestionAnswering, "first")
    chunks = passes(table, tokenizer, options.overlap, labelled=False)
    # Trainer drops the global mask if the model is stock, and so takes none.
    collator = lfattn.Collator(DataCollatorWithPadding(tokenizer))
    trainer = Trainer(model, training, data_collator=collator, processing_class=tokenizer)
    if options.train:
        lessons = read_table(options.train, options.encoding, COLUMNS, ["answer_start"])
        trainer.train_dataset = passes(lessons, tokenizer, options.overlap, labelled=True)
        train(trainer)

    logits = map(torch.as_tensor, trainer.predict(chunks).predictions)
    guesses = best_answers(table, chunks, *logits)
    exact, f1 = torch.tensor(list(map(scores, guesses, table["answer"]))).mean(0).tolist()
    trainer.accelerator.print(
        f"Exact match {exact:.1%}, F1 {f1:.1%}, on {len(table)} questions in {len(chunks)} passes "
        f"of up to {tokenizer.model_max_length} tokens"
    )
    if options.out and trainer.is_world_process_zero():
        pairs = zip(table["question"], guesses, strict=True)
        lines = (json.dumps({"question": asked, "answer": x}) + "\n" for asked, x in pairs)
        (options.out / "answers.jsonl").write_text("".join(lines))
    return exact, f1


if __name__ == "__main__":
    with command.reporting_errors():
        main()
