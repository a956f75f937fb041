"""Answer questions over whole documents in one pass, with the question's tokens global.

python -m examples.question_answering --eval test.json [--train train.json --out reader]
python -m examples.question_answering --model reader --predict questions.csv answers.jsonl

Files are in SQuAD's layout, or are CSV or JSON Lines with the columns question, context and
answer. For training, answer_start picks among several occurrences. A document longer than
--length is read in overlapping chunks, so --stock --length 384 is the usual method.
"""

import argparse
import collections
import json
import math
from collections.abc import Iterable
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torchmetrics.functional.text import squad
from transformers import AutoModelForQuestionAnswering, Trainer

from examples.common import command, encoder
from examples.common.training import outputs, train
from examples.question_answering import files
from examples.question_answering.files import Question, Span

DEFAULT_MODEL = "distilbert/distilbert-base-cased-distilled-squad"
LONGEST_ANSWER = 30  # tokens, as is usual for SQuAD


def passes(asked: Question, tokenizer: Any, overlap: int) -> list[dict[str, Any]]:
    """One row for each pass of the model over the document."""
    question = asked.text.strip()
    room = tokenizer.model_max_length - len(tokenizer(question, "").input_ids) - 2
    if room <= overlap:
        raise ValueError(
            f"{asked.place}: the question leaves {room} tokens for the document, and "
            f"--overlap is {overlap}. Raise --length, or lower --overlap."
        )
    encoded = tokenizer(
        question,
        asked.context,
        truncation="only_second",
        stride=overlap,
        return_overflowing_tokens=True,
    )
    rows = []
    for at, chunk in enumerate(encoded.encodings):
        in_context = torch.tensor([part == 1 for part in chunk.sequence_ids])
        if not in_context.any():
            raise ValueError(f"{asked.place}: the tokenizer finds no token in the context.")
        rows.append(
            {name: encoded[name][at] for name in tokenizer.model_input_names}
            | {"first": int(in_context.nonzero()[0])}
            | {"offsets": torch.tensor(chunk.offsets)[in_context]}
        )
    return rows


def with_answer(row: dict[str, Any], span: Span | None) -> dict[str, Any]:
    """As in SQuAD, a chunk without the whole answer points at its first token."""
    first = last = 0
    starts, ends = row["offsets"].T
    if span and starts[0] <= span[0] and span[1] <= ends[-1]:
        inside = (((span[0] < ends) & (starts < span[1])).nonzero()[:, 0] + row["first"]).tolist()
        first, last = (inside[0], inside[-1]) if inside else (0, 0)
    return row | {"start_positions": first, "end_positions": last}


def _dataset(rows: Iterable[dict[str, Any]]) -> Dataset:
    return Dataset.from_list([{k: x for k, x in row.items() if k != "offsets"} for row in rows])


def best_span(
    starts: Tensor, ends: Tensor, longest: int = LONGEST_ANSWER
) -> tuple[float, int, int]:
    """Its score, and its first and last token."""
    longest = min(longest, len(ends))
    padded = torch.nn.functional.pad(ends, (0, longest - 1), value=-torch.inf)
    best, extra = padded.unfold(0, longest, 1).max(1)
    first = int((starts + best).argmax())
    return float(starts[first] + best[first]), first, first + int(extra[first])


def answer(
    trainer: Trainer, questions: list[Question], options: argparse.Namespace
) -> list[dict[str, Any]]:
    """The span with the highest logits, or the one furthest ahead of its chunk's "no answer".

    The loss ignores a constant added to a chunk's logits, so only the lead is trained to compare
    across chunks. But it needs a model that has learned to say "no answer".
    """
    config: Any = getattr(trainer.model, "config", None)
    rows = [
        (at, row)
        for at, asked in enumerate(questions)
        for row in passes(asked, trainer.processing_class, options.overlap)
    ]
    logits = outputs(trainer, _dataset(row for _, row in rows))
    spans = collections.defaultdict(list)
    for (at, row), *pair in zip(rows, *map(torch.as_tensor, logits), strict=True):
        offsets = row["offsets"]
        starts, ends = (torch.cat([x[:1], x[row["first"] :][: len(offsets)]]) for x in pair)
        total, first, last = best_span(starts[1:], ends[1:], config.longest_answer)
        lead = total - float(starts[0] + ends[0])
        score = total - float(starts.logsumexp(0) + ends.logsumexp(0))
        is_answer = lead >= 0 or not config.allow_no_answer
        rank = total if is_answer and options.best_chunk == "logits" else lead
        span = int(offsets[first, 0]), int(offsets[last, 1])
        spans[at].append((is_answer, rank, span, score if is_answer else score - lead))
    found = []
    for at, asked in enumerate(questions):
        is_answer, _, span, score = max(spans[at])
        start, end = asked.as_written(span)
        one: dict[str, Any] = {"answer": asked.written[start:end], "start": start, "end": end}
        if not is_answer:
            one = {"answer": "", "start": None, "end": None}
        one["score"] = math.exp(score)
        found.append(command.row_of(at, asked.id) | {"question": asked.text} | one)
    return found


def scores(guess: str, *truths: str) -> tuple[float, float]:
    """SQuAD's exact match and F1, against the nearest truth. With none, no answer is right."""
    target: Any = {"id": "", "answers": {"text": list(truths or [""])}}
    found = squad({"id": "", "prediction_text": guess}, target)
    return round(float(found["exact_match"]) / 100, 6), round(float(found["f1"]) / 100, 6)


def _training_set(trainer: Trainer, options: argparse.Namespace) -> tuple[Dataset, int, bool]:
    """Also the longest answer in tokens, and whether a question has none."""
    lessons, notices = files.lessons(files.read(options.train, options.encoding))
    rows, lost = [], 0
    for asked, span in lessons:
        own = [
            with_answer(x, span) for x in passes(asked, trainer.processing_class, options.overlap)
        ]
        if span and not any(x["end_positions"] for x in own):
            lost += 1
        else:
            rows += own
    if lost:
        cause = f"{lost} answers lie whole in no chunk. Raise --overlap or --length."
        if not rows:
            raise ValueError(cause)
        notices.append(f"{cause} Training skips their questions.")
    for notice in notices:
        trainer.accelerator.print(notice)
    longest = max(x["end_positions"] - x["start_positions"] + 1 for x in rows)
    return _dataset(rows), longest, any(span is None for _, span in lessons)


def main(arguments: list[str] | None = None) -> tuple[float, float] | None:
    """Returns exact match and F1 on --eval."""
    parser = command.parser_for(__doc__)
    encoder.declare(parser, DEFAULT_MODEL)
    parser.add_argument("--overlap", type=int, default=128, help="tokens that two chunks share")
    parser.add_argument(
        "--best-chunk",
        choices=("logits", "lead"),
        default="logits",
        help='compare chunks by their logits, or by their lead over "no answer"',
    )
    parser.add_argument(
        "--longest-answer", type=int, help="in tokens (default: 30, or the longest in training)"
    )
    parser.add_argument(
        "--allow-no-answer",
        action=argparse.BooleanOptionalAction,
        help="default: if a question in training had none",
    )
    options, training = command.parse(parser, arguments, batch=2)
    if options.longest_answer is not None and options.longest_answer < 1:
        parser.error("--longest-answer must be at least 1")
    encoder.use_trained(options)
    held_out = options.eval and files.read(options.eval, options.encoding)
    new = options.predict and files.read(options.predict[0], options.encoding, labelled=False)
    # A start and an end, however many classes the checkpoint's own head had.
    model, tokenizer = encoder.load(
        options,
        AutoModelForQuestionAnswering,
        "question",
        needs_head=not options.train,
        num_labels=2,
    )
    for asked in [*(held_out or []), *(new or [])] if options.train else []:
        passes(asked, tokenizer, options.overlap)  # to fail before training, and not after it
    trainer = Trainer(model, training, processing_class=tokenizer)
    config, say, longest, has_none = model.config, trainer.accelerator.print, 0, False
    if options.train:
        trainer.train_dataset, longest, has_none = _training_set(trainer, options)
    # The config keeps both, so that the saved reader answers as it was trained to.
    longest = max(longest, getattr(config, "longest_answer", LONGEST_ANSWER))
    config.longest_answer = options.longest_answer or longest
    has_none |= getattr(config, "allow_no_answer", False)
    config.allow_no_answer = (
        has_none if options.allow_no_answer is None else options.allow_no_answer
    )
    if options.train:
        train(trainer)
    say(f"Answers have at most {config.longest_answer} tokens: see --longest-answer.")
    if new:
        command.write_predictions(trainer, options.predict[1], answer(trainer, new, options))
    if not held_out:
        return None

    truths = [[x.text for x in asked.answers] for asked in held_out]
    sizes = [min((len(tokenizer.tokenize(x)) for x in texts), default=0) for texts in truths]
    if count := sum(size > config.longest_answer for size in sizes):
        say(f"{count} of --eval's answers are longer, and so can't be matched.")
    if (count := truths.count([])) and not config.allow_no_answer:
        say(f"{count} of --eval's questions have no answer, but get one: see --allow-no-answer.")
    found = answer(trainer, held_out, options)
    each = [scores(x["answer"], *texts) for x, texts in zip(found, truths, strict=True)]
    exact, f1 = torch.tensor(each).mean(0).tolist()
    say(f"Exact match {exact:.1%}, F1 {f1:.1%}, on {len(held_out)} questions")
    if options.out and trainer.is_world_process_zero():
        (options.out / "answers.jsonl").write_text("".join(json.dumps(x) + "\n" for x in found))
    return exact, f1
