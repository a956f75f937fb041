"""Does a patched model work with the usual libraries, and on real weights?"""

import copy

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from sentence_transformers import SentenceTransformer
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import lfattn
from compile_tests.support.models import tiny, tokens
from compile_tests.support.tools import backends_used, long_text
from lfattn.backends import selection
from lfattn.tools.cli import main

ROBERTA, MPNET = "FacebookAI/roberta-base", "sentence-transformers/all-mpnet-base-v2"


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(ROBERTA)


def classifier(**options):
    return lfattn.patch(tiny("roberta", AutoModelForSequenceClassification), window=8, **options)


def trainer(model, tokenizer, folder):
    lengths = (70, 90, 80, 100)
    data = [
        {
            "input_ids": [7 + i] * n,
            "global_attention_mask": [0] * (n - 3) + [1] * 3,
            "label": i % 2,
            "id": i,
        }
        for i, n in enumerate(lengths)
    ]
    settings = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        max_steps=4,
        save_steps=2,
        learning_rate=0.01,
        use_cpu=True,
        gradient_checkpointing=True,
        disable_tqdm=True,
    )
    collator = lfattn.Collator(transformers.DataCollatorWithPadding(tokenizer))
    return transformers.Trainer(model, settings, collator, data)


@pytest.fixture
def global_counts(monkeypatch):
    def watch(call, *args, forward=selection.forward):
        if call.masks.global_attention_mask is not None:
            counts.update(call.masks.global_attention_mask.sum(1).tolist())
        return forward(call, *args)

    counts = set()
    monkeypatch.setattr(selection, "forward", watch)
    return counts


def test_trainer_keeps_the_global_mask_and_resumes(tokenizer, tmp_path, global_counts):
    whole, resumed = classifier(global_projections=True), classifier(global_projections=True)
    global_counts.clear()  # of the check that `patch` makes
    trainer(whole, tokenizer, tmp_path / "whole").train()
    assert global_counts == {3}
    trainer(resumed, tokenizer, tmp_path / "resumed").train(
        str(tmp_path / "whole" / "checkpoint-2")
    )
    assert_close(resumed.state_dict(), whole.state_dict())
    assert_close(
        lfattn.from_pretrained(tmp_path / "whole" / "checkpoint-4").state_dict(), whole.state_dict()
    )


def test_lora_trains_and_merges(tokenizer, tmp_path, global_counts):
    model, inputs = get_peft_model(classifier(), LoraConfig(task_type="SEQ_CLS")), tokens(100)
    trainer(model, tokenizer, tmp_path).train()
    assert global_counts == {3}
    assert all(p.any() for name, p in model.named_parameters() if "lora_B" in name)
    expected = model.eval()(**inputs).logits
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(
        lfattn.from_pretrained(tmp_path / "merged")(**inputs).logits, expected, atol=1e-4, rtol=1e-4
    )


def test_the_collator_pads_on_the_tokenizers_side(tokenizer):
    left = copy.deepcopy(tokenizer)
    left.padding_side = "left"
    collate = lfattn.Collator(transformers.DataCollatorWithPadding(left))
    examples = [
        {"input_ids": [5] * n, "global_attention_mask": [1] + [0] * (n - 1)} for n in (2, 3)
    ]
    assert collate(examples)["global_attention_mask"].tolist() == [[0, 1, 0], [1, 0, 0]]
    with pytest.raises(ValueError, match="Example 1 of this batch has 3 tokens, and none"):
        collate([examples[0], {"input_ids": [5, 5, 5]}])


def test_question_mask(tokenizer):
    batch = tokenizer(["Who?", "Why not?"], ["Me.", "So."], padding=True, return_tensors="pt")
    chosen = [
        ids[flags == 1]
        for ids, flags in zip(batch.input_ids, lfattn.question_mask(batch), strict=True)
    ]
    assert [tokenizer.decode(x) for x in chosen] == ["<s>Who?</s></s>", "<s></s></s>So.</s>"]
    assert lfattn.question_mask(tokenizer("Who?", "Me."), 1) == [1, 0, 0, 1, 1, 1, 1, 1]
    with pytest.raises(ValueError, match="needs pairs"):
        lfattn.question_mask(tokenizer("Who?"))


def test_other_dtypes_and_export_with_a_dynamic_length():
    model = classifier(global_projections=True)

    def inputs(length):
        return tokens(length) | {"global_attention_mask": torch.rand(2, length) < 0.1}

    length, longer = torch.export.Dim("length", max=4096), inputs(333)
    program = torch.export.export(
        model, (), inputs(50), dynamic_shapes={x: {1: length} for x in longer}
    )
    expected = model(**longer).logits
    assert_close(program.module()(**longer).logits, expected)
    assert_close(model.to(torch.float64)(**longer).logits.float(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.sweep_after_first
@torch.no_grad()
@pytest.mark.parametrize(
    "name, length",
    [
        (ROBERTA, 200),
        (MPNET, 200),
        ("google-t5/t5-small", 200),
        ("answerdotai/ModernBERT-base", 400),
    ],
)
def test_real_weights_give_the_stock_outputs_where_the_pattern_is_the_same(name, length):
    model, text = AutoModel.from_pretrained(name), long_text()[:4000]
    inputs = AutoTokenizer.from_pretrained(name)(
        [text, text[:300]], max_length=length, truncation=True, padding=True, return_tensors="pt"
    )
    encoder, real = model.encoder if "t5" in name else model, inputs.attention_mask == 1
    expected = encoder(**inputs)[0][real]
    lfattn.patch(model)
    assert (encoder(**inputs)[0][real] - expected).norm() < 1e-4 * expected.norm()
    # A window that covers the input, which a bare patch would leave to torch's attention.
    lfattn.patch(model, window=None if "Modern" in name else 2 * length)
    with backends_used() as used:
        found = encoder(**inputs)[0][real]
    assert used
    assert (found - expected).norm() < 1e-4 * expected.norm()
    lfattn.patch(model, window=4)
    assert (encoder(**inputs)[0][real] - expected).norm() > 1e-2 * expected.norm()


@pytest.mark.sweep
def test_sentence_transformer_reads_further_and_reloads(tmp_path):
    model, text = SentenceTransformer(MPNET, device="cpu"), long_text()[:2500]
    texts = [text, text + " Bananas are yellow, and grow in the tropics." * 5]
    first, second = model.encode(texts, convert_to_tensor=True)
    assert_close(first, second)  # both were cut short
    assert lfattn.patch(model, max_length=4096).max_seq_length == 4096
    found = model.encode(texts, convert_to_tensor=True)
    assert 0.7 < found[0] @ found[1] < 0.999
    model.save(str(tmp_path))
    again = lfattn.from_pretrained(tmp_path, model_class=SentenceTransformer, device="cpu")
    assert_close(again.encode(texts, convert_to_tensor=True), found)


@pytest.mark.sweep
def test_convert_then_a_pipeline_past_512_tokens(tmp_path):
    command = [
        "convert",
        ROBERTA,
        str(tmp_path / "long"),
        "--max-length",
        "1024",
        "--window",
        "256",
    ]
    main(command)
    model, tokenizer = lfattn.from_pretrained(command[2]), AutoTokenizer.from_pretrained(command[2])
    assert (tokenizer.model_max_length, lfattn.describe(model).layers[0].window) == (
        1024,
        (128, 128),
    )
    text = long_text()[:3000] + ". The capital of France is <mask>."
    assert len(tokenizer(text).input_ids) > 600
    assert (
        transformers.pipeline("fill-mask", model, tokenizer=tokenizer, device="cpu")(text)[0][
            "token_str"
        ]
        == " Paris"
    )
    with pytest.raises(SystemExit, match="would be overwritten"):
        main(command)
