"""Loads the folders that `test_routes` saved, each way in a process of its own. Prints what failed.

Every route forks from a process that has imported the other libraries, and not lfattn.
"""

import os
import sys
import traceback

import peft
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoConfig, AutoModel, BertForSequenceClassification
from transformers import AutoModelForSequenceClassification as Classifier

TRUST = {"trust_remote_code": True}
TEXTS = [" ".join(f"w{i}" for i in range(length)) for length in (90, 70)]


def logits(model):
    inputs = transformers.AutoTokenizer.from_pretrained("classifier")(TEXTS[0], return_tensors="pt")
    return model.eval()(**inputs).logits


def hidden(model):
    return model.eval()(torch.arange(5, 95)[None]).last_hidden_state


def from_config(**options):
    model = Classifier.from_config(AutoConfig.from_pretrained("classifier", **options))
    model.load_state_dict(torch.load("weights.pt"))
    return logits(model)


def pipeline(**options):
    run = transformers.pipeline("text-classification", "classifier", device="cpu", **options)
    return torch.tensor([[run(TEXTS[0], function_to_apply="none")[0]["score"]]])


def embed(model):
    return model.encode(TEXTS, convert_to_tensor=True)


def rank(model):
    return model.predict([("w1 w2", TEXTS[0])], convert_to_tensor=True)


def on_stock(adapter):
    return logits(peft.PeftModel.from_pretrained(Classifier.from_pretrained("stock"), adapter))


# What is expected, and a function of the options for the loader. These can also run the stub.
WITH_STUB = {
    "auto class": ("logits", lambda **x: logits(Classifier.from_pretrained("classifier", **x))),
    "another head": ("hidden", lambda **x: hidden(AutoModel.from_pretrained("classifier", **x))),
    "another attention asked for": (
        "hidden",
        lambda **x: hidden(
            AutoModel.from_pretrained("classifier", attn_implementation="sdpa", **x)
        ),
    ),
    "from_config": ("logits", from_config),
    "pipeline": ("logits", pipeline),
    "SentenceTransformer": ("embed", lambda **x: embed(SentenceTransformer("sentence", **x))),
    "CrossEncoder": ("rank", lambda **x: rank(CrossEncoder("classifier", **x))),
}
WITH_IMPORT = WITH_STUB | {
    "its own class": (
        "logits",
        lambda: logits(BertForSequenceClassification.from_pretrained("classifier")),
    ),
    "AutoPeftModel": (
        "lora",
        lambda: logits(peft.AutoPeftModelForSequenceClassification.from_pretrained("lora")),
    ),
    "an adapter by transformers": ("lora", lambda: logits(Classifier.from_pretrained("lora"))),
    "an adapter on a stock base": ("lora", lambda: on_stock("lora")),
    "a prompt on a stock base": ("prompt", lambda: on_stock("prompt")),
}
OURS = {
    "folder": ("logits", lambda load: logits(load("classifier"))),
    "adapter": ("lora", lambda load: logits(load("lora"))),
    "sentence model": (
        "embed",
        lambda load: embed(load("sentence", model_class=SentenceTransformer)),
    ),
}


def check(expected, found):
    torch.testing.assert_close(found, torch.load("expected.pt")[expected], atol=1e-5, rtol=1e-5)


def with_import(expected, route):
    import lfattn

    check(
        expected, route(lfattn.from_pretrained) if (expected, route) in OURS.values() else route()
    )
    assert not lfattn.describe(Classifier.from_pretrained("stock")).patched


def with_stub(expected, route):
    check(expected, route(**TRUST))


def with_neither(expected, route):
    with pytest.raises((ValueError, KeyError, AttributeError)) as caught:
        route()
    assert "run `import lfattn`" in str(caught.value)[:120]
    assert transformers.AutoTokenizer.from_pretrained("classifier").model_max_length == 100


def remote_code():
    check("remote", hidden(AutoModel.from_pretrained("remote", **TRUST)))


def in_a_fork(name, function, *arguments):
    assert "lfattn" not in sys.modules
    if child := os.fork():
        if os.waitpid(child, 0)[1] != 0:
            print("FAILED", name, flush=True)
        return
    try:
        with torch.no_grad():
            function(*arguments)
    except BaseException:
        traceback.print_exc(file=sys.stdout)
        sys.stdout.flush()
        os._exit(1)
    os._exit(0)


def main(folder):
    os.chdir(folder)
    ways = {with_import: WITH_IMPORT | OURS, with_stub: WITH_STUB, with_neither: WITH_IMPORT}
    for way, routes in ways.items():
        for name, route in routes.items():
            in_a_fork(f"{name}, {way.__name__}", way, *route)
    in_a_fork("remote code", remote_code)
    print("ran", 1 + sum(map(len, ways.values())))
