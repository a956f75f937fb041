"""Does training on the fast backend follow the same run on `dense`?"""

import pytest
import torch
from transformers import AutoModelForMaskedLM

import lfattn
from compile_tests.support.models import tiny


def losses(backend, autocast):
    """Of learning to repeat the first token everywhere, which takes global attention."""
    model = tiny("bert", AutoModelForMaskedLM, hidden_dropout_prob=0.0)
    lfattn.patch(model, window=4, max_length=40, global_tokens="first", global_projections=True)
    optimizer, curve = torch.optim.AdamW(model.train().parameters(), lr=5e-3), []
    for _ in range(50):
        ids = torch.randint(10, 14, (16, 40))
        ids[:, 0] += 10
        with lfattn.use_backend(backend):
            with torch.autocast("cpu", enabled=autocast):
                loss = model(ids, labels=ids[:, :1].repeat(1, 40)).loss
            optimizer.zero_grad()
            loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return torch.tensor(curve)


@pytest.mark.sweep_after_first
@pytest.mark.parametrize("autocast, tolerance", [(False, 1e-4), (True, 0.03)])
def test_the_loss_curves_agree(autocast, tolerance):
    found, expected = losses("tvm", autocast), losses("dense", autocast)
    assert expected[-1] < 0.5  # guessing among the four gives 1.39
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
