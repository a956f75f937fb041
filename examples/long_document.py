"""Ask questions about a long document: cut, in chunks, and whole with lfattn.

python -m examples.long_document
python -m examples.long_document --text report.txt --question "Who wrote it?"
"""

import argparse
import copy
import pydoc_data.topics
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

import lfattn
from examples.common import command, text
from examples.question_answering import DEFAULT_MODEL, best_span
from lfattn.core.table import format_table

# On the language reference's chapter on types, which comes with every Python. A right answer
# holds these words.
QUESTIONS = {
    "What is None used to signify?": "absence of a value",
    "How are frozen sets created?": "frozenset()",
    "What is a function that uses the yield statement called?": "generator function",
    "What do traceback objects represent?": "stack trace",
}
LONGEST_QUESTION = 256  # tokens, which leaves room for the document in a chunk
CHUNKS = {"max_length": 384, "stride": 48, "return_overflowing_tokens": True}


class Reader(NamedTuple):
    model: Any
    tokenizer: Any
    cutting: dict[str, Any]  # the tokenizer's options

    @torch.no_grad()
    def answer(self, question: str, document: str) -> tuple[str, int]:
        """The best span in any piece of the document, and the character at which it starts."""
        pieces = self.tokenizer([question], [document], truncation="only_second", **self.cutting)
        names, spans = self.tokenizer.model_input_names, []
        # One at a time, which on a CPU is faster than a batch.
        for row, piece in enumerate(pieces.encodings):
            inputs = {x: torch.tensor([pieces[x][row]], device=self.model.device) for x in names}
            found = self.model(**inputs)
            own = [at for at, part in enumerate(piece.sequence_ids) if part == 1]
            score, first, last = best_span(found.start_logits[0, own], found.end_logits[0, own])
            spans.append((score, piece.offsets[own[first]][0], piece.offsets[own[last]][1]))
        _, start, end = max(spans)
        return " ".join(document[start:end].split()), start


def readers(name: str) -> dict[str, Reader]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name)
    stock, loading = AutoModelForQuestionAnswering.from_pretrained(name, output_loading_info=True)
    if loading["missing_keys"]:
        raise ValueError(f"{name} was not trained to answer questions. Name a model that was.")
    patched, unlimited = copy.deepcopy((stock.to(device), tokenizer))
    lfattn.patch(patched, tokenizer=unlimited)
    return {
        "cut": Reader(stock, tokenizer, {}),
        "in chunks": Reader(stock, tokenizer, CHUNKS),
        "with lfattn": Reader(patched, unlimited, {}),
    }


def run(name: str, document: str, questions: Mapping[str, str | None]) -> None:
    print(f"Loading {name}. The first run downloads it, and builds a kernel.", flush=True)
    ways = readers(name)
    tokenizer = ways["cut"].tokenizer
    if max(len(tokenizer.tokenize(x)) for x in questions) > LONGEST_QUESTION:
        raise ValueError(f"A question may have up to {LONGEST_QUESTION} tokens. Shorten it.")
    if not (length := len(tokenizer.tokenize(document, verbose=False))):
        raise ValueError("The tokenizer finds no token in the text.")
    for reader in ways.values():  # so that building the kernel is not timed
        reader.answer(next(iter(questions)), document[:5000])
    print(
        f"\nThe document has {length:,} tokens, and the model reads {tokenizer.model_max_length}.\n"
        "So it must be cut, or read in chunks. With lfattn it is read whole, in one pass."
    )

    seconds = dict.fromkeys(ways, 0.0)
    for question, truth in questions.items():
        print(f"\n{question}")
        for way, reader in ways.items():
            start = time.perf_counter()
            answer, at = reader.answer(question, document)
            seconds[way] += time.perf_counter() - start
            verdict = "" if truth is None else "right  " if truth in answer else "wrong  "
            print(f"  {way:13}{verdict}{answer}  [{at / len(document):.0%} in]", flush=True)
    rows = [[way, f"{x / len(questions):.2f}"] for way, x in seconds.items()]
    print(f"\n{format_table([['', 'seconds for each question'], *rows])}")
    print(
        "\nThe only change for lfattn was lfattn.patch(model, tokenizer=tokenizer).\n"
        "docs/results.md scores the three ways on more questions, and on other tasks.\n"
        "docs/speed.md shows how to go faster on a CPU."
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m examples.long_document",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--model", default=DEFAULT_MODEL, help="one that answers questions")
    parser.add_argument("--text", type=Path, help="a text file (default: a chapter on Python)")
    parser.add_argument("--question", action="append", help="may be given several times")
    text.declare(parser)
    options = parser.parse_args(arguments)
    if options.text and not options.question:
        parser.error('--text needs a question, such as --question "Who wrote it?"')
    transformers.logging.set_verbosity_error()
    with command.reporting_errors():
        if options.text:
            document = text.read_text(options.text, options.encoding)
        else:
            document = " ".join(pydoc_data.topics.topics["types"].split())
        run(options.model, document, dict.fromkeys(options.question or ()) or QUESTIONS)


if __name__ == "__main__":
    main()
