"""Resolve coreference over whole documents. Files are in the style of CoNLL-2012.

python -m examples.coreference --train train.conll --eval test.conll --out resolver
python -m examples.coreference --out resolver --resume --predict words.txt mentions.jsonl

It writes predictions.conll to --out, for the official scorer.
"""

from collections.abc import Iterator
from typing import Any

import torch
from safetensors.torch import load_model
from transformers import AutoModel, Trainer

import lfattn
from examples.common import command, encoder
from examples.common.training import outputs, train
from examples.coreference import conll
from examples.coreference.conll import Document, Span
from examples.coreference.model import SpanRanker
from examples.coreference.scores import conll_f1, pairs

FAR = 512  # words, and so at least as many tokens


def encode(document: Document, tokenizer: Any, labelled: bool) -> dict[str, torch.Tensor]:
    tokens = tokenizer(" ".join(document.words), verbose=False, return_offsets_mapping=True)
    # The text's tokens lie between two special ones. A word that has no token takes the next.
    token_ends = torch.tensor([end for _, end in tokens.offset_mapping[1:-1]])
    sizes = torch.tensor([len(word) for word in document.words])
    word_ends = (sizes + 1).cumsum(0) - 1
    first = torch.searchsorted(token_ends, word_ends - sizes, right=True)
    last = torch.searchsorted(token_ends, word_ends, right=True) - 1
    row = {
        "input_ids": torch.tensor(tokens.input_ids),
        "word_edges": torch.stack([first, last.maximum(first)], 1) + 1,
    }
    if labelled:
        mentions = [(*span, entity) for span, entity in document.entities.items()]
        row["mentions"] = torch.tensor(mentions, dtype=torch.long).view(-1, 3)
    return row


def token_of(word: str, tokenizer: Any) -> int:
    """As it stands within a text, where a space comes before each word."""
    ids: list[int] = tokenizer.encode(f" {word}", add_special_tokens=False)
    if len(ids) != 1 or ids[0] == tokenizer.unk_token_id:
        raise ValueError(f"--global-words takes words of one known token, and {word!r} isn't one.")
    return ids[0]


def resolve(trainer: Trainer, rows: Any) -> Iterator[tuple[dict[Span, int], dict[Span, float]]]:
    """Each document's mentions, with their entities and with the probabilities of their links."""
    for links, scores in zip(*outputs(trainer, rows), strict=True):
        entities: dict[Span, int] = {}
        beliefs: dict[Span, float] = {}
        # Links come in the text's order, so an antecedent's entity is known before it is needed.
        for link, score in zip(links.tolist(), scores.tolist(), strict=True):
            mention, antecedent = tuple(link[:2]), tuple(link[2:])
            if mention != antecedent:  # which Trainer's padding is not, either
                entities[mention] = entities.setdefault(antecedent, len(entities))
                beliefs[mention] = score
                beliefs.setdefault(antecedent, score)
        yield entities, beliefs


def main(arguments: list[str] | None = None) -> dict[int, float] | None:
    parser = command.parser_for(__doc__)
    encoder.declare(parser, "FacebookAI/roberta-base")
    parser.add_argument("--longest-mention", type=int, default=30, help="in words")
    parser.add_argument("--mentions-per-word", type=float, default=0.4, help="spans to rank")
    parser.add_argument("--head-rate", type=float, default=1e-3, help="the head's learning rate")
    parser.add_argument("--global-words", nargs="+", help="which see, and are seen by, all others")
    options, training = command.parse(parser, arguments, learning_rate=2e-5)
    if not (options.train or options.resume):
        parser.error("the head needs training: pass --train, or --resume to evaluate --out's")
    if training.train_batch_size != 1 or training.eval_batch_size != 1:
        parser.error("a batch is one document: use --gradient-accumulation-steps, or torchrun")
    documents = conll.read(options.eval, options.encoding) if options.eval else []
    new = conll.read(options.predict[0], options.encoding, False) if options.predict else []
    body, tokenizer = encoder.load(options, AutoModel, "none")
    if options.global_words:
        lfattn.patch(body, global_tokens=[token_of(x, tokenizer) for x in options.global_words])
    if command.take_checkpointing(training):
        body.gradient_checkpointing_enable()
    held_out, unseen = ([encode(x, tokenizer, labelled=False) for x in y] for y in (documents, new))
    limit = tokenizer.model_max_length
    model = SpanRanker(body, options.longest_mention, options.mentions_per_word, limit)
    head = [x for name, x in model.named_parameters() if not name.startswith("encoder.")]
    groups = [{"params": list(body.parameters())}, {"params": head, "lr": options.head_rate}]
    optimizer = torch.optim.AdamW(
        groups, training.learning_rate, weight_decay=training.weight_decay
    )
    trainer = Trainer(model, training, optimizers=(optimizer, None))
    say = trainer.accelerator.print
    rows: list[dict[str, torch.Tensor]] = []
    if options.train:
        lessons = conll.read(options.train, options.encoding)
        if not any(document.entities for document in lessons):
            raise ValueError(f"{options.train} marks no mention in its last column.")
        trainer.train_dataset = rows = [encode(x, tokenizer, labelled=True) for x in lessons]
    if count := sum(len(x["input_ids"]) > limit for x in (*rows, *held_out, *unseen)):
        say(f"{count} documents have over {limit} tokens, and are encoded in chunks: see --length.")
    if options.train:
        train(trainer)
    else:
        load_model(model, options.out / "model.safetensors")

    if new:
        lines = [
            {"row": at, "start": first, "end": last + 1, "entity": entity}
            | {"text": " ".join(new[at].words[first : last + 1]), "score": scores[first, last]}
            for at, (entities, scores) in enumerate(resolve(trainer, unseen))
            for (first, last), entity in sorted(entities.items())
        ]
        command.write_predictions(trainer, options.predict[1], lines)
    if not documents:
        return None
    found = [entities for entities, _ in resolve(trainer, held_out)]
    if trainer.is_world_process_zero():
        text = "".join(map(conll.written, documents, found))
        (options.out / "predictions.conll").write_text(text, "utf-8")
    result = {}
    for apart, label in ((0, "all"), (FAR, f"{FAR} or more words apart")):
        guessed, true = pairs(found, apart), pairs([x.entities for x in documents], apart)
        result[apart] = 2 * len(guessed & true) / max(len(guessed) + len(true), 1)
        say(f"F1 {result[apart]:.1%} on {len(true)} pairs of mentions, {label}")
    standard = conll_f1([x.entities for x in documents], found)
    say("F1 without singletons:", ", ".join(f"{name} {x:.1%}" for name, x in standard.items()))
    return result


if __name__ == "__main__":
    with command.reporting_errors():
        main()
