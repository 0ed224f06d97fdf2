"""Packed rows and padded batches give a real model the losses of their documents alone."""

import functools

import numpy as np
import pytest
import torch

from shmring import RingLoader
from shmring.data import Buckets, Packed, pad

pytestmark = pytest.mark.frameworks

LENGTHS = [9, 1, 14, 5, 2, 20, 7, 3, 11]
DOCUMENTS = [np.random.RandomState(n).randint(1, 50, n) for n in LENGTHS]
SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def small_model(family, attention):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    tokens = {"bos_token_id": None, "eos_token_id": None}
    more = {} if family == "gpt2" else {"intermediate_size": 64, "num_key_value_heads": 2}
    # Large weights, so that attending to another document changes the losses plainly.
    config = transformers.AutoConfig.for_model(
        family, initializer_range=0.3, **SIZES, **tokens, **more
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.eval().requires_grad_(False)


def token_losses(model, labels, **inputs):
    logits = model(**inputs).logits[:, :-1].transpose(1, 2)
    losses = torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="none")
    return losses[labels[:, 1:] != -100]


def losses_alone(model, documents):
    rows = [torch.as_tensor(document)[None] for document in documents]
    return torch.cat([token_losses(model, row, input_ids=row) for row in rows])


def one_batch(rows):
    with RingLoader(rows, len(rows), num_workers=1, output="torch") as loader:
        (batch,) = loader
    return batch


def pieces_in(batch):
    starts = torch.nonzero(batch["position_ids"].ravel() == 0).ravel()
    return [part for part in batch["input_ids"].ravel().tensor_split(starts[1:]) if part.any()]


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
def test_a_packed_row_gives_the_token_losses_of_its_documents_alone(family, attention, split):
    model = small_model(family, attention)
    samples = [{"input_ids": tokens, "attention_mask": [1] * len(tokens)} for tokens in DOCUMENTS]
    batch = one_batch(Packed(samples, 26, lengths=LENGTHS, split=split))
    pieces = pieces_in(batch)
    assert split or sorted(p.tolist() for p in pieces) == sorted(d.tolist() for d in DOCUMENTS)
    wanted = losses_alone(model, pieces)
    assert len(wanted) == sum(LENGTHS) - len(pieces)
    torch.testing.assert_close(token_losses(model, **batch, use_cache=False), wanted)
    torch.testing.assert_close(model(**batch, use_cache=False).loss, wanted.mean())


@pytest.mark.parametrize("mistake", ["cache", "attention_mask"])
def test_a_cache_or_an_attention_mask_lets_documents_see_each_other_as_the_manual_warns(mistake):
    model, batch = small_model("llama", "sdpa"), one_batch(Packed(DOCUMENTS, 26, lengths=LENGTHS))
    mask = {"attention_mask": torch.ones_like(batch["input_ids"]), "use_cache": False}
    found = token_losses(model, **batch, **({} if mistake == "cache" else mask))
    assert (found - losses_alone(model, pieces_in(batch))).abs().max() > 0.1


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_with_its_mask_gives_them_too(side):
    model = small_model("llama", "sdpa")
    samples = [{"input_ids": d, "labels": [-100, *d[1:].tolist()]} for d in DOCUMENTS]
    collate = functools.partial(pad, value={"labels": -100}, side=side, mask="attention_mask")
    options = {"collate_fn": collate, "seed": 0, "num_workers": 1, "output": "torch"}
    with RingLoader(samples, batch_sampler=Buckets(LENGTHS, 64), **options) as loader:
        for batch, keys in zip(loader, Buckets(LENGTHS, 64), strict=True):
            wanted = losses_alone(model, [DOCUMENTS[key] for key in keys])
            torch.testing.assert_close(token_losses(model, **batch), wanted, rtol=1e-4, atol=1e-4)
