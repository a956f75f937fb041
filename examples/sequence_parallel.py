"""Continue a masked language model's pretraining, with each document spread over several devices.

torchrun --nproc-per-node 4 -m examples.sequence_parallel --train train.txt --out long-roberta \\
    --length 65536 --sequence-ranks 2
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForMaskedLM, DataCollatorForLanguageModeling

import lfattn
from examples.common import command, encoder, text
from examples.masked_lm import IGNORED, blocks, tokenize


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    encoder.declare(parser, "FacebookAI/roberta-base")
    text.declare(parser)
    parser.add_argument("--train", type=Path, required=True, help="a text file")
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the model")
    parser.add_argument("--sequence-ranks", type=int, help="ranks for each document (default: all)")
    parser.add_argument("--batch", type=int, help="documents in a step (default: one a group)")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    options = parser.parse_args(arguments)
    if "WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun, as --help shows")
    ranks = int(os.environ["WORLD_SIZE"])
    options.sequence_ranks = options.sequence_ranks or ranks
    options.groups, rest = divmod(ranks, options.sequence_ranks)
    options.batch = options.batch or options.groups
    if rest or options.groups < 1 or options.batch % options.groups:
        parser.error(
            f"--sequence-ranks must divide the {ranks} ranks into groups, and --batch must be a "
            "multiple of their number"
        )
    if options.out.is_file() or any(options.out.glob("*")):
        parser.error(f"{options.out} is not empty. Name a new folder")
    return options


def distribute(model: Any, mesh: DeviceMesh) -> None:
    """The weights are sharded within a group, and their gradients averaged over all ranks."""
    lfattn.shard_sequence(model, mesh["sequence"])
    stacks = (x for x in model.modules() if isinstance(x, torch.nn.ModuleList))
    for layer in next(stacks):
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)


def main(arguments: list[str] | None = None) -> list[float]:
    options = parse(arguments)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shape, names = (options.groups, options.sequence_ranks), ("data", "sequence")
    mesh = init_device_mesh(device, shape, mesh_dim_names=names)
    torch.manual_seed(0)
    model, tokenizer = encoder.load(options, AutoModelForMaskedLM, "ends", pretrains=True)
    ids = tokenize(options.train, options.encoding, tokenizer)
    documents = blocks(ids, tokenizer, *tokenizer.encode(""))
    distribute(model.train(), mesh)
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate)
    mask = DataCollatorForLanguageModeling(tokenizer)
    torch.manual_seed(dist.get_rank())  # for dropout

    losses = []
    for step in range(options.steps):
        with torch.random.fork_rng(devices=[]):  # every rank draws the same batch and masks
            torch.default_generator.manual_seed(step)
            chosen = torch.randint(len(documents), (options.batch,))
            batch = mask([{"input_ids": documents[at]} for at in chosen])
        group = mesh["data"].get_local_rank()
        own = {name: x.chunk(options.groups)[group].to(device) for name, x in batch.items()}
        # Groups have different numbers of masked tokens.
        share = (own["labels"] != IGNORED).sum() / max(int((batch["labels"] != IGNORED).sum()), 1)
        loss = model(**own).loss * share * options.groups
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        dist.all_reduce(total)
        losses.append(float(total) / mesh.size())
        if dist.get_rank() == 0:
            print(f"step {step + 1}: loss {losses[-1]:.4f}", flush=True)

    whole = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights = get_model_state_dict(model, options=whole)
    if dist.get_rank() == 0:
        model.save_pretrained(options.out, state_dict=weights)
        tokenizer.save_pretrained(options.out)
    return losses


if __name__ == "__main__":
    with command.reporting_errors():
        main()
