"""A stock BERT or ModernBERT in llama.cpp's server, which must be on the PATH."""

import contextlib
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.runtimes.job import Job, Ready, Unavailable, needs


@contextlib.contextmanager
def serve(job: Job, precision: str) -> Iterator[Ready]:
    if not shutil.which("llama-server"):
        raise Unavailable("needs llama-server")
    path = job.stem.with_suffix(f".{precision}.gguf")
    _write(job, path, precision)
    with _server(job, path, pooling="none") as step:
        hidden_states = torch.tensor(step())
    # Pooled, or most of the time would go to writing JSON.
    with _server(job, path, pooling="mean") as step:
        step()
        yield Ready(hidden_states, step)


@contextlib.contextmanager
def _server(job: Job, path: Path, pooling: str) -> Iterator[Callable[[], Any]]:
    httpx = needs("httpx")
    socket, length = path.with_suffix(f".{pooling}.sock"), job.chunks.shape[1]
    options = {
        "--model": path,
        "--host": socket,
        "--pooling": pooling,
        "--threads": torch.get_num_threads(),
        "--parallel": 1,
        "--cache-ram": 0,
        **dict.fromkeys(("--ctx-size", "--batch-size", "--ubatch-size"), length),
    }
    command = ["llama-server", "--embeddings", "--offline", "--log-disable"]
    command += [str(x) for pair in options.items() for x in pair]
    transport = httpx.HTTPTransport(uds=str(socket))
    with (
        subprocess.Popen(command) as process,
        httpx.Client(transport=transport, base_url="http://localhost", timeout=None) as client,
    ):

        def embed(ids: list[int]) -> Any:
            answer = client.post("/embeddings", json={"input": ids})
            return answer.raise_for_status().json()[0]["embedding"]

        try:
            while not (socket.exists() and client.get("/health").is_success):
                if process.poll() is not None:
                    raise RuntimeError(f"{' '.join(command)} failed.")
                time.sleep(0.1)
            yield lambda: [embed(ids) for ids in job.chunks.tolist()]
        finally:
            process.terminate()


def _write(job: Job, path: Path, precision: str) -> None:
    """conda-forge's build has no converter. The server gets ids, so it needs no vocabulary."""
    gguf, config = needs("gguf"), job.model.config
    is_modern = config.model_type == "modernbert"
    architecture = gguf.MODEL_ARCH.MODERN_BERT if is_modern else gguf.MODEL_ARCH.BERT
    file = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    file.add_tokenizer_model("none")
    file.add_vocab_size(config.vocab_size)
    file.add_block_count(config.num_hidden_layers)
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_causal_attention(False)
    if is_modern:
        file.add_layer_norm_eps(config.norm_eps)
        file.add_sliding_window(config.local_attention)
        file.add_sliding_window_pattern(config.layer_types.index("full_attention", 1))
        file.add_rope_freq_base(config.rope_parameters["full_attention"]["rope_theta"])
        file.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    else:
        file.add_layer_norm_eps(config.layer_norm_eps)
        file.add_token_type_count(config.type_vocab_size)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, tensor in job.model.state_dict().items():
        if name.startswith("pooler"):
            continue
        array, kind = tensor.numpy(), gguf.GGMLQuantizationType.F32
        if precision == "int8" and tensor.dim() == 2 and "embeddings" not in name:
            kind = gguf.GGMLQuantizationType.Q8_0
        known_as = names.get_name(name, try_suffixes=(".weight", ".bias"))
        file.add_tensor(known_as, gguf.quantize(array, kind), raw_dtype=kind)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
