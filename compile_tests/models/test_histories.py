"""Whatever is done to a model, in any order, does it equal stock under the dense masks?"""

import copy
import pickle
import tempfile
import warnings

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn
from transformers import AutoModel, AutoModelForTokenClassification

import lfattn
from compile_tests.support.models import ends, pair_mask, tiny, tiny_config, tokens

REACHES = st.sampled_from([1, 3, 8])


class History(RuleBasedStateMachine):
    """Keeps its own record of what each layer should do, and asks lfattn nothing."""

    @initialize(model_type=st.sampled_from(["bert", "roberta"]))
    def build(self, model_type):
        self.type, self.model = model_type, tiny(model_type, num_hidden_layers=3)
        self.spare = 2 * (model_type == "roberta")
        self.length = self.stock_length = 66 - self.spare
        self.reaches, self.rule = [None] * 3, None

    @property
    def encoder(self):
        return self.model.base_model

    @rule(
        reach=REACHES,
        top=REACHES,
        rule=st.sampled_from(["ends", "none"]),
        length=st.sampled_from([70, 90]),
        projections=st.booleans(),
        through_head=st.booleans(),
    )
    def patch(self, reach, top, rule, length, projections, through_head):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*drops the model's")
            lfattn.patch(
                self.model if through_head else self.encoder,
                window=2 * reach,
                layers={-1: {"window": 2 * top}},
                global_tokens=rule,
                global_projections=projections,
                max_length=length,
            )
        self.reaches = [reach] * (len(self.reaches) - 1) + [top]
        self.rule, self.length = rule, max(length, self.stock_length)

    @precondition(lambda self: self.rule)
    @rule()
    def unpatch(self):
        lfattn.unpatch(self.model)
        self.reaches, self.rule, self.length = [None] * len(self.reaches), None, self.stock_length

    @rule(clone=st.sampled_from([copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]))
    def clone(self, clone):
        self.model = clone(self.model)

    @rule(more=st.integers(1, 9))
    def resize_embeddings(self, more):
        self.model.resize_token_embeddings(
            self.encoder.config.vocab_size + more, mean_resizing=False
        )

    @precondition(lambda self: self.rule)
    @rule(length=st.sampled_from([50, 100]))
    def resize_positions(self, length):
        embeddings, size = self.encoder.embeddings, length + self.spare
        padding = embeddings.position_embeddings.padding_idx
        embeddings.position_embeddings = nn.Embedding(size, 32, padding)
        embeddings.position_ids = torch.arange(size)[None]
        embeddings.token_type_ids = torch.zeros(1, size, dtype=torch.long)
        self.encoder.config.max_position_embeddings = size
        self.length, self.stock_length = length, min(length, self.stock_length)

    @precondition(lambda self: len(self.reaches) > 1)
    @rule(at=st.sampled_from([0, -1]), tell_config=st.booleans())
    def drop_a_layer(self, at, tell_config):
        del self.encoder.encoder.layer[at], self.reaches[at]
        if tell_config:
            self.encoder.config.num_hidden_layers = len(self.reaches)

    @rule()
    def wrap_in_a_head(self):
        head = tiny(self.type, AutoModelForTokenClassification)
        self.encoder.pooler = None
        setattr(head, self.type, self.encoder)
        self.model = head

    @precondition(lambda self: self.rule)
    @rule()
    def save_and_load(self):
        self.model = self.reloaded()

    def reloaded(self):
        with tempfile.TemporaryDirectory() as folder:
            self.model.save_pretrained(folder)
            return lfattn.from_pretrained(folder)

    @invariant()
    @torch.no_grad()
    def equals_the_reference(self):
        inputs = tokens(self.length)
        real = inputs["attention_mask"].bool()
        words = self.encoder.get_input_embeddings().num_embeddings
        sizes = {"max_position_embeddings": self.length + self.spare, "vocab_size": words}
        stock = AutoModel.from_config(
            tiny_config(self.type, num_hidden_layers=len(self.reaches), **sizes)
        )
        # Global projections stay copies of the others here, so the reference needs none.
        stock.eval().load_state_dict(self.encoder.state_dict(), strict=False)
        expected = stock.embeddings(inputs["input_ids"])
        for layer, reach in zip(stock.encoder.layer, self.reaches, strict=True):
            is_global = ends(real) & (self.rule == "ends")
            expected = layer(expected, pair_mask(real, reach or self.length, is_global))

        for model in (self.model, *([self.reloaded()] if self.rule else [])):
            found = model.base_model(**inputs).last_hidden_state
            torch.testing.assert_close(found[real], expected[real], atol=1e-4, rtol=1e-4)
            description = lfattn.describe(model)
            assert description.max_length == self.length
            assert [x.window and x.window[0] for x in description.layers] == self.reaches


TestHistories = History.TestCase
TestHistories.settings = settings(
    max_examples=settings().max_examples // 10, stateful_step_count=12
)
