"""The virtual card's kernels of decoding, against PyTorch."""

import pytest
import torch
from test_card_kernels import BF16, F16, I32, TILE, UNLIMITED, Card, blank, close, zeros
from torch.nn import functional

from mindtrain.rehearsal.card.device import CardError

SCALE = 0.3


def attend(q, k, v, mask=None, asked=None, filled=None, mode=0, layout="BNSD", precise=0, chip="Ascend910B1"):
    """Take and return [B, N, S, D], whichever layout the card is given."""
    heads, kv_heads, shape = q.shape[1], k.shape[1], q.transpose(1, 2).shape
    if layout != "BNSD":
        q, k, v = (x.transpose(1, 2).flatten(len(layout) - 1).contiguous() for x in (q, k, v))
    y, unused = blank(q), [None] * 17
    settings = heads, SCALE, UNLIMITED, UNLIMITED, layout, kv_heads, mode, precise, 0, 0, False, 0, 0
    Card(chip).aclnn("FusedInferAttentionScoreV2", q, [k], [v], None, mask, asked, filled, *unused, *settings, y, None)
    return y if layout == "BNSD" else y.reshape(shape).transpose(1, 2)


def in_pytorch(q, k, v, visible=None):
    return functional.scaled_dot_product_attention(q, k, v, visible, scale=SCALE, enable_gqa=True)


def random_inputs(queries, heads=6, kv_heads=2, width=16):
    torch.manual_seed(0)
    return torch.randn(3, heads, queries, width), *torch.randn(2, 3, kv_heads, 12, width)


@pytest.mark.parametrize("layout", ["BNSD", "BSND", "BSH"])
@pytest.mark.parametrize("queries, mode", [(1, 0), (1, 2), (4, 2), (4, 3)])
def test_attention_reads_only_each_rows_filled_slots(layout, queries, mode):
    (q, k, v), filled = random_inputs(queries), (4, 12, 7)
    for row, length in enumerate(filled):
        k[row, :, length:] = v[row, :, length:] = torch.nan
    y = attend(q, k, v, TILE if queries > 1 else None, None, filled, mode, layout)
    for row, length in enumerate(filled):
        visible = torch.ones(queries, length, dtype=torch.bool).tril(0 if mode == 2 else length - queries)
        close(y[row], in_pytorch(q[row], k[row, :, :length], v[row, :, :length], visible if queries > 1 else None))


def test_one_length_serves_every_row_and_queries_past_theirs_get_zeros():
    q, k, v = random_inputs(4)
    expected = in_pytorch(q[:, :, :3], k[:, :, :5], v[:, :, :5])
    close(attend(q, k, v, asked=(3,), filled=(5,)), functional.pad(expected, (0, 0, 0, 1)))


@pytest.mark.parametrize("queries", [1, 4])
def test_a_given_mask_discards_its_ones(queries):
    q, k, v = random_inputs(queries)
    mask = torch.rand(3, 1, queries, 12) < 0.5
    close(attend(q, k, v, mask), in_pytorch(q, k, v, ~mask))


@pytest.mark.parametrize(
    "sizes, arguments, rule",
    [
        ({}, {"filled": (4, 13, 7)}, "from 0 to S, 12"),
        ({}, {"filled": (4, 7)}, "one for each row"),
        ({}, {"mode": 3}, r"\[2048, 2048\] mask"),
        ({}, {"mode": 3, "mask": TILE.T.contiguous()}, "the mask is causal"),
        ({}, {"mode": 5}, "sparse mode is 0 to 4"),
        ({}, {"mask": zeros(3, 1, 4, 11, dtype=torch.bool)}, "covers every query and slot"),
        ({}, {"mask": ~zeros(4, 12, dtype=torch.bool)}, "leaves each query a key"),
        ({}, {"chip": "Ascend910A"}, "first-generation"),
        ({"queries": 1}, {"precise": 2}, "0 or 1 for one query"),
        ({"width": 24}, {}, "multiple of 16"),
        ({"width": 528}, {}, "D at most 512"),
        ({"heads": 65, "kv_heads": 1}, {}, "1 to 64 times"),
        ({"heads": 5}, {}, "1 to 64 times"),
    ],
)
def test_attention_refuses_what_cann_rules_out(sizes, arguments, rule):
    with pytest.raises(CardError, match=rule):
        attend(*random_inputs(**{"queries": 4} | sizes), **arguments)


def test_a_cache_write_changes_only_each_rows_run():
    cache, new, starts = torch.randn(2, 3, 9, 4).to(BF16), torch.randn(2, 3, 2, 4).to(BF16), torch.tensor([7, 1])
    slots = (starts.reshape(2, 1, 1, 1) + torch.arange(2).reshape(2, 1)).expand(new.shape)
    expected = cache.scatter(2, slots, new)
    Card().aclnn("InplaceScatterUpdate", cache, starts.to(I32), new, -2)
    assert torch.equal(cache, expected)
    for arguments, rule in (
        ((starts + 1, new, -2), "are within 9"),
        ((starts - 2, new, -2), "are within 9"),
        ((starts, new, 0), "not the first"),
        ((starts, new.to(F16), -2), "one dtype"),
    ):
        with pytest.raises(CardError, match=rule):
            Card().aclnn("InplaceScatterUpdate", cache, *arguments)
