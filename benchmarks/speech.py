"""A CTC model on one long recording: word errors, time and peak memory, stock and patched.

python -m benchmarks.speech en_US_f_Allison core-sounds-en.txt
"""

import argparse
import copy
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jiwer
import numpy
import torch
import transformers
from scipy import signal
from scipy.io import wavfile

import lfattn
from benchmarks import record
from benchmarks.memory import peak_of
from examples.common import command
from lfattn.core.table import format_table

_RATE = 16_000
_CHUNK, _CONTEXT = 30 * _RATE, 4 * _RATE  # a chunk has this much on each side that is not decoded
# Digits and remarks in brackets are not spelt as they are spoken.
_SENTENCE = re.compile(r"^([\w/-]+): ([A-Za-z ,.'?!-]{40,})$", re.MULTILINE)


def joined(folder: Path, transcripts: Path, seconds: float) -> tuple[Any, str]:
    """The clips end to end, and their words. `transcripts` has a line "name: words" for each."""
    sounds: list[Any] = []
    texts = []
    for name, words in _SENTENCE.findall(transcripts.read_text(encoding="utf-8")):
        if sum(map(len, sounds)) < seconds * _RATE and (path := folder / f"{name}.wav").exists():
            rate, samples = wavfile.read(path)
            sounds.append(signal.resample_poly(samples / 2**15, _RATE, rate).astype("float32"))
            texts.append(words)
    if not sounds:
        raise ValueError(f'No line of {transcripts} is like "name: words", for a file in {folder}.')
    return numpy.concatenate(sounds), " ".join(texts)


def measure(
    stock: Any, processor: Any, sound: Any, words: str, windows: list[int]
) -> dict[str, dict[str, float]]:
    def letters(model: Any, part: Any) -> torch.Tensor:
        inputs = processor.feature_extractor(part, sampling_rate=_RATE, return_tensors="pt")
        found: torch.Tensor = model(**inputs).logits[0].argmax(1)
        return found

    def in_chunks() -> torch.Tensor:
        found, step = [], _CHUNK - 2 * _CONTEXT
        for start in range(0, len(sound), step):
            first = max(start - _CONTEXT, 0)
            part = sound[first : start + step + _CONTEXT]
            frames = letters(stock, part)
            begin, end = (
                round((x - first) * len(frames) / len(part)) for x in (start, start + step)
            )
            found.append(frames[begin:end])
        return torch.cat(found)

    def patched(**options: Any) -> Callable[[], torch.Tensor]:
        model = lfattn.patch(
            copy.deepcopy(stock, {id(x): x for x in stock.parameters()}), **options
        )
        letters(model, sound[: 2 * _CHUNK])  # builds the kernels
        return lambda: letters(model, sound)

    methods = {"stock, whole": lambda: letters(stock, sound), "stock, in chunks": in_chunks}
    methods |= {"bare patch": patched()} | {f"window={x}": patched(window=x) for x in windows}
    return {name: _score(method, processor, words) for name, method in methods.items()}


def _score(method: Callable[[], torch.Tensor], processor: Any, words: str) -> dict[str, float]:
    runs = []

    def step() -> None:
        start = time.perf_counter()
        runs.append((method(), time.perf_counter() - start))

    peak = peak_of(step, "cpu")
    ((frames, seconds),) = runs
    texts = (words, processor.batch_decode(frames[None])[0])
    said, heard = (" ".join(re.findall(r"[a-z']+", x.lower())) for x in texts)
    return {"word errors, %": 100 * jiwer.wer(said, heard), "seconds": seconds, "MiB": peak / 2**20}


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speech", description=__doc__)
    parser.add_argument("folder", type=Path, help="of mono 16-bit .wav files")
    parser.add_argument("transcripts", type=Path, help='a line "name: words" for each')
    parser.add_argument("--model", default="nvidia/parakeet-ctc-0.6b")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--windows", type=int, nargs="*", default=[], help="to try as well")
    parser.add_argument("--out", type=Path, default=record.DATA / "quality", help="for the data")
    options = parser.parse_args(arguments)
    sound, words = joined(options.folder, options.transcripts, options.seconds)
    stock = transformers.AutoModelForCTC.from_pretrained(options.model, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(options.model)
    methods = measure(stock, processor, sound, words, options.windows)
    sizes = {"model": options.model, "seconds": len(sound) / _RATE, "words": len(words.split())}
    record.write(options.out / "speech.json", "cpu", sizes | {"methods": methods})
    rows = [[name, *(f"{x:.1f}" for x in found.values())] for name, found in methods.items()]
    print(sizes, format_table([["", *methods["bare patch"]], *rows]), sep="\n\n")


if __name__ == "__main__":
    with command.reporting_errors():
        main()
