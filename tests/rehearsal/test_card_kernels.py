"""The virtual card's kernels, launched as the driver launches them, against PyTorch and hand calculation."""

import struct
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.nn import functional

from mindtrain.rehearsal.card import calls
from mindtrain.rehearsal.card.device import CardError, Device

F32, F16, BF16, I32, I64, U8 = torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.uint8
CODES = {F32: 0, F16: 1, I32: 3, U8: 4, I64: 9, torch.bool: 12, BF16: 27}
BASE, UNLIMITED, INF = 1 << 40, 2**31 - 1, float("inf")
TILE = torch.ones(2048, 2048, dtype=U8).triu(1)


@dataclass
class Scalar:
    value: float


@dataclass
class Single:
    """A C float, as opposed to a double."""

    value: float


class Card:
    """Takes PyTorch tensors, copies them to the card, and copies them back after the launch."""

    def __init__(self, chip="Ascend910B1", **settings):
        self.device = Device(chip, np.zeros(2**24, np.uint8), BASE, **settings)
        self.placed, self.top = [], 0

    def place(self, tensor):
        size = tensor.numel() * tensor.element_size()
        on_card = torch.from_numpy(self.device.memory)[self.top : self.top + size].view(tensor.dtype)
        on_card = on_card.as_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())
        self.placed.append((tensor, on_card))
        address, self.top = BASE + self.top, self.top + size + -size % 64
        return [address, CODES[tensor.dtype], list(tensor.shape)]

    def fetch(self):
        for tensor, on_card in self.placed:
            tensor.data.copy_(on_card)
        self.placed, self.top = [], 0

    def handle(self, value):
        if isinstance(value, torch.Tensor):
            return {"tensor": [*self.place(value), list(value.stride()), 0, 1]}
        if isinstance(value, Scalar):
            code, form = (9, "q") if isinstance(value.value, int) else (0, "f")
            return {"scalar": [code, struct.pack(form, value.value).hex()]}
        if isinstance(value, list):
            return {"list": [self.handle(item) for item in value]}
        return {"array": list(value)} if isinstance(value, tuple) else {"text": value}

    def registers(self, arguments):
        words, floats = [], b""
        for value in arguments:
            if isinstance(value, float | Single):
                floats += struct.pack("f4x", value.value) if isinstance(value, Single) else struct.pack("d", value)
            else:
                words.append([int(value or 0), None] if isinstance(value, int | None) else [1, self.handle(value)])
        return words, floats.ljust(64, b"\0").hex()

    def aclnn(self, name, *arguments):
        calls.run_aclnn(self.device, name, *self.registers(arguments))
        self.fetch()
        return arguments[-1]

    def operand(self, value):
        if isinstance(value, torch.Tensor):
            return [*self.place(value.contiguous()), None, "x"]
        return [0, CODES[I64], list(np.shape(value)), np.array(value, np.int64).tobytes().hex(), "constant"]

    def aclop(self, name, inputs, outputs, **attributes):
        operands = [[self.operand(value) for value in values] for values in (inputs, outputs)]
        calls.run_aclop(self.device, name, *operands, attributes)
        self.fetch()
        return outputs[0] if outputs else None


@pytest.fixture
def card():
    torch.manual_seed(0)
    return Card()


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def zeros(*shape, dtype=F32):
    return torch.zeros(shape, dtype=dtype)


def blank(like):
    return torch.full(like.shape, 77).to(like.dtype)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=2e-5, check_stride=False)


def gradients(y, *inputs):
    """Return a random dy, the gradients that it gives, and blank tensors for the card's."""
    dy = torch.randn(y.shape)
    return dy, list(torch.autograd.grad(y, inputs, dy)), [blank(x) for x in inputs]


X = torch.randn(3, 4, generator=torch.Generator().manual_seed(1))
Y, ROWS, COLUMNS = X.flip(0) + 0.25, torch.tensor([2, 0, 2]), torch.tensor([[3, 0], [1, 2], [0, 2]])


@pytest.mark.parametrize(
    ("name", "arguments", "after", "expected"),
    [
        ("Erf", [X], [], X.erf()),
        ("Sigmoid", [X * 200], [], (X * 200).sigmoid()),
        ("Muls", [X, Scalar(0.5)], [], X / 2),
        ("Sub", [X, Y[0], Scalar(2)], [], X - 2 * Y[0]),
        ("Add", [X, Y.to(BF16), Scalar(1)], [], X + Y.to(BF16)),
        ("LtTensor", [X, Y], [], X < Y),
        ("Clamp", [X, None, Scalar(0.5)], [], X.clamp(max=0.5)),
        ("DivMods", [ROWS - 3, Scalar(2), 1], [], torch.tensor([0, -1, 0])),
        ("SWhere", [X < Y, X.to(BF16), Y.to(BF16)], [], X.minimum(Y).to(BF16)),
        ("Mm", [X, Y.T], [0], X @ Y.T),
        ("BatchMatMul", [X[None], Y.T[None]], [0], (X @ Y.T)[None]),
        ("Addmm", [X[0, :3], X, Y.T, Scalar(2), Scalar(3)], [0], 2 * X[0, :3] + 3 * X @ Y.T),
        ("ReduceSum", [X, (), False, 0], [], X.sum()),
        ("LinalgVectorNorm", [X, Scalar(2.0), (), False, 0], [], X.norm()),
        ("Mean", [X, (-1,), True, 0], [], X.mean(-1, keepdim=True)),
        ("Amin", [X, (0,), False], [], X.amin(0)),
        ("ArgMax", [X, -1, False], [], X.argmax(-1)),
        ("LogSoftmax", [X, 0], [], X.log_softmax(0)),
        ("Cat", [[X.to(BF16), Y.to(BF16)], -1], [], torch.cat([X, Y], -1).to(BF16)),
        ("Stack", [[X, Y], 1], [], torch.stack([X, Y], 1)),
        ("Expand", [X, (2, -1, 4)], [], X.expand(2, -1, 4)),
        ("Slice", [X, -1, 1, 4, 2], [], X[:, 1::2]),
        ("ConstantPadNd", [X, (1, -2), Scalar(5)], [], functional.pad(X, (1, -2), value=5)),
        ("Gather", [X, 1, COLUMNS], [], X.gather(1, COLUMNS)),
        ("Scatter", [X, 1, COLUMNS, Y, 0], [], X.scatter(1, COLUMNS, Y)),
        ("ScatterAdd", [X, 1, COLUMNS // 2, Y], [], X.scatter_add(1, COLUMNS // 2, Y)),
        ("Embedding", [X, ROWS], [], X[ROWS]),
        ("EmbeddingDenseBackward", [X, ROWS, 3, 0, False], [], torch.stack([0 * X[0], 0 * X[0], X[0] + X[2]])),
        ("Arange", [Scalar(1), Scalar(8), Scalar(3)], [], torch.tensor([1, 4, 7])),
    ],
)
def test_plain_aclnn_kernels(card, name, arguments, after, expected):
    card.aclnn(name, *arguments, out := blank(expected), *after)
    close(out, expected)


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "expected"),
    [
        ("AddN", [X, Y, X], {"N": 3}, [2 * X + Y]),
        ("RsqrtGrad", [X, Y], {}, [-0.5 * Y * X**3]),
        ("BatchMatMul", [X[None], Y[None]], {"adj_x1": True}, [(X.T @ Y)[None]]),
        ("ReduceSum", [X, []], {"keep_dims": False}, [X]),
        ("ReduceMean", [X, -1], {"keep_dims": True}, [X.mean(-1, keepdim=True)]),
        ("Cumsum", [COLUMNS, 0], {"exclusive": True, "reverse": True}, [torch.tensor([[1, 4], [0, 2], [0, 0]])]),
        ("TopK", [X, 2], {"sorted": True}, list(X.topk(2))),
        ("TopK", [zeros(4), 2], {}, [zeros(2), torch.tensor([0, 1])]),
        ("Pack", [X[0, 0].to(BF16), X[0, 1].to(BF16)], {"axis": 0}, [X[0, :2].to(BF16)]),
        ("Unpack", [X], {"axis": 1}, list(X.T)),
        ("Split", [1, X], {"num_split": 2}, list(X.chunk(2, 1))),
        ("Tile", [X, [2, 1]], {}, [X.repeat(2, 1)]),
        ("Fill", [[2], X[0, 0]], {}, [X[0, 0].repeat(2)]),
        ("Slice", [X, [1, 2], [-1, 1]], {}, [X[1:, 2:3]]),
        ("CustSliceGrad", [X[1:], Y, [1, 0], [2, 4]], {}, [torch.cat([zeros(1, 4), X[1:]])]),
        ("StridedSlice", [X, [1, 9], [2, 4], [1, 2]], {"shrink_axis_mask": 1, "begin_mask": 2}, [X[1, ::2]]),
        ("StridedSliceGrad", [[4], [1], [4], [2], torch.tensor([5.0, 6])], {}, [torch.tensor([0.0, 5, 0, 6])]),
        ("GatherV2", [X.to(BF16), ROWS, 1], {"batch_dims": 0}, [X[:, ROWS].to(BF16)]),
        ("GatherNd", [X, COLUMNS[1:]], {}, [X[[1, 0], [2, 2]]]),
        ("UnsortedSegmentSum", [X, ROWS - 1, 2], {}, [torch.stack([0 * X[0], X[0] + X[2]])]),
        ("UnsortedSegmentSum", [X, ROWS - 5, 2], {}, [zeros(2, 4)]),
        ("ScatterNd", [ROWS[:, None], torch.tensor([1, 2, 4]), [4]], {}, [torch.tensor([2, 0, 5, 0])]),
        ("ScatterElements", [X, COLUMNS, Y[:, :2]], {"axis": 1}, [X.scatter(1, COLUMNS, Y)]),
        ("ScatterUpdate", [X.clone(), ROWS[:2], Y[:2]], {}, [torch.stack([Y[1], X[1], Y[0]])]),
    ],
)
def test_plain_aclop_kernels(card, name, inputs, attributes, expected):
    card.aclop(name, inputs, outputs := [blank(each) for each in expected], **attributes)
    close(outputs, expected)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_casts_round_to_the_nearest_even(card, dtype):
    ties = 1 + torch.arange(16) * 2.0**-11 * (8 if dtype == BF16 else 1)
    x = torch.cat([torch.randn(70_000) * 1e3, ties, torch.tensor([INF, -INF, torch.nan, 3.4e38, 1e-40])])
    x.view(I32)[0] = -1  # Rounding this NaN's bits would carry into the sign, and give 0.
    narrow = card.aclnn("Cast", x, CODES[dtype], zeros(len(x), dtype=dtype))
    wide = card.aclnn("Cast", narrow, CODES[F32], blank(x))
    torch.testing.assert_close(wide, x.to(dtype).float(), atol=0, rtol=0, equal_nan=True)


def test_kernels_change_variables_in_place(card):
    total = torch.ones(3, 4)
    card.aclnn("InplaceAdd", total, X.to(BF16), Scalar(1))
    card.aclop("AssignAdd", [total, Y], [blank(Y)])
    close(total, 1 + X.to(BF16).float() + Y)
    card.aclop("Assign", [total, Y], [blank(Y)])
    card.aclnn("InplaceMaskedFillScalar", total, X > 0, Scalar(3))
    close(total, Y.masked_fill(X > 0, 3))
    card.aclnn("InplaceZero", narrow := X.to(BF16))
    assert not narrow.any()


def test_a_view_has_an_offset_and_strides(card):
    address, code, _ = card.place(X)
    column = [1, {"tensor": [address, code, [3], [4], 2, 1]}]
    calls.run_aclnn(card.device, "Neg", [column, [1, card.handle(out := zeros(3))]], "")
    card.fetch()
    close(out, -X[:, 2])


def test_integers_are_divided_in_float32(card):
    x = torch.tensor([2**31 - 1, 2**31 - 65536, -7, 7], dtype=I32)
    assert card.aclnn("FloorDivides", x, Scalar(65536), blank(x)).tolist() == [32768, 32767, -1, 0]


@pytest.mark.parametrize(
    ("forward", "backward", "function"),
    [
        (["Silu"], ["SiluBackward"], functional.silu),
        (["Gelu"], ["GeluBackward"], lambda x: functional.gelu(x, approximate="tanh")),
        (["GeluV2", 0], ["GeluBackwardV2", "none"], functional.gelu),
        (["SwiGlu", -1], ["SwiGluGrad", -1], lambda x: functional.silu(x[:, :4]) * x[:, 4:]),
    ],
)
def test_activations(card, forward, backward, function):
    y = function(x := leaf(3, 8))
    dy, expected, actual = gradients(y, x)
    close(card.aclnn(forward[0], x, *forward[1:], blank(y)), y)
    card.aclnn(backward[0], dy, x, *backward[1:], *actual)
    close(actual, expected)


def test_fast_gelu_and_softmax(card):
    x = leaf(3, 8)
    y = x * torch.sigmoid(1.702 * x)
    dy, expected, actual = gradients(y, x)
    close(card.aclop("FastGelu", [x], [blank(y)]), y)
    close(card.aclop("FastGeluGrad", [dy, x], actual), expected[0])
    dy, expected, actual = gradients(y := x.softmax(-1), x)
    close(card.aclnn("Softmax", x, -1, blank(y)), y)
    close(card.aclnn("SoftmaxBackward", dy, y, -1, *actual), expected[0])


def test_rms_norm(card):
    x, gain = leaf(2, 3, 8), leaf(8)
    dy, expected, actual = gradients(y := functional.rms_norm(x, [8], gain, 1e-2), x, gain)
    rstd = card.aclnn("RmsNorm", x, gain, 1e-2, out := blank(y), zeros(2, 3, 1))
    card.aclnn("RmsNormGrad", dy, x, rstd, gain, *actual)
    close([out, *actual], [y, *expected])
    card.aclnn("RmsNorm", x.to(BF16), gain, 1e-2, out.to(BF16), rstd)


@pytest.mark.parametrize("is_older", [False, True])
def test_layer_norm(card, is_older):
    x, gain, bias = leaf(3, 8), leaf(8), leaf(8)
    dy, expected, actual = gradients(y := functional.layer_norm(x, [8], gain, bias, 1e-7), x, gain, bias)
    out, mean, spread = blank(y), zeros(3, 1), zeros(3, 1)
    if is_older:
        card.aclop("LayerNorm", [x, gain, bias], [out, mean, spread], epsilon=1e-7)
        card.aclop("LayerNormGrad", [dy, x, spread, mean, gain], actual)
    else:
        card.aclnn("LayerNorm", x, (8,), gain, bias, 1e-7, out, mean, spread)
        card.aclnn("LayerNormBackward", dy, x, (8,), mean, spread, gain, bias, (1, 1, 1), *actual)
    close([out, *actual], [y, *expected])


@pytest.mark.parametrize("mode", [0, 1])
def test_rope(card, mode):
    x, cos, sin = leaf(2, 5, 3, 8), leaf(1, 5, 1, 8), leaf(1, 5, 1, 8)
    interleaved = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(3)
    y = x * cos + (interleaved if mode else torch.cat([-x[..., 4:], x[..., :4]], 3)) * sin
    dy, expected, actual = gradients(y, x, cos, sin)
    close(card.aclnn("RotaryPositionEmbedding", x, cos, sin, mode, blank(y)), y)
    card.aclnn("RotaryPositionEmbeddingGrad", dy, cos, sin, x, mode, *actual)
    close(actual, expected)


def adamw(card, weight, m, v, grad, step):
    card.aclnn("ApplyAdamWV2", weight, m, v, v.clone(), grad, step, *map(Single, (0.1, 0.9, 0.95, 0.2, 1e-3)), 0, 0)


def test_adamw_counts_from_zero(card):
    weight, m, v = (reference := leaf(6)).detach().clone(), zeros(6), zeros(6)
    optimizer = torch.optim.AdamW([reference], 0.1, (0.9, 0.95), 1e-3, 0.2)
    for step in range(3):
        reference.grad = torch.randn(6)
        optimizer.step()
        adamw(card, weight, m, v, reference.grad, torch.tensor([step]))
    close(weight, reference.detach())


def test_the_older_adamw(card):
    v, m, weight = (torch.tensor([value]) for value in (4.0, 2.0, 10.0))
    settings = [torch.tensor(value) for value in (0.1, 0.5, 0.5, 0.75, 0.25, 0.2, 1.0)]
    card.aclop("AdamApplyOneWithDecayAssign", [torch.tensor([2.0]), v, m, weight, *settings], [v, m, weight])
    close(torch.cat([v, m, weight]), torch.tensor([4, 2, 10 - 0.1 * (2 / 3 + 2)]))


def grouped(card, x, weight, ends, out, group_type=0):
    return card.aclnn("GroupedMatmulV3", [x], [weight], *[None] * 5, ends, 3, group_type, [out])[0]


def test_a_mixture_of_experts(card):
    tokens, matrices, shares = leaf(3, 4), leaf(4, 4, 5), leaf(3, 2)
    chosen, ends = torch.tensor([[3, 0], [0, 2], [3, 2]], dtype=I32), torch.tensor([2, 2, 4, 6])
    y = torch.einsum("th,tkhw,tk->tw", tokens, matrices[chosen], shares)
    dy, expected, (d_tokens, d_matrices, d_shares) = gradients(y, tokens, matrices, shares)

    slots = card.aclnn("MoeTokenPermute", tokens, chosen, 0, False, rows := zeros(6, 4), zeros(6, dtype=I32))
    assert slots.tolist() == [4, 0, 1, 2, 5, 3]
    results = grouped(card, rows, matrices, ends, zeros(6, 5))
    close(card.aclnn("MoeTokenUnpermute", results, slots, shares, False, None, blank(y)), y)

    card.aclnn("MoeTokenUnpermuteGrad", results, dy, slots, shares, False, None, d_results := zeros(6, 5), d_shares)
    grouped(card, rows.T, d_results, ends, d_matrices, group_type=2)
    d_rows = grouped(card, d_results, matrices.mT, ends, blank(rows))
    card.aclnn("MoeTokenPermuteGrad", d_rows, slots, 2, False, d_tokens)
    close([d_tokens, d_matrices, d_shares], expected)


def attention(card, q, k, v, dy=None, *, layout="BSND", heads=4, rows=(2, 4, 8), ends=(), mode=2, **given):
    """Return the card's output and, with dy, its gradients."""
    masks = given.get("bias"), given.get("drop_mask"), None, given.get("mask", TILE)
    window = given.get("window", (UNLIMITED, 0))
    settings = None, *ends, 0.3, given.get("keep", 1.0), *window, heads, layout, 0, mode
    saved = zeros(*rows, 8), zeros(*rows, 8), None, blank(q if dy is None else dy)
    card.aclnn("FlashAttentionVarLenScore" if ends else "FlashAttentionScore", q, k, v, *masks, *settings, *saved)
    grads = [] if dy is None else [blank(x) for x in (q, k, v)]
    if grads:
        name = "FlashAttentionUnpaddingScoreGrad" if ends else "FlashAttentionScoreGrad"
        card.aclnn(name, q, k, v, dy, *masks, *saved, *settings, *grads, None)
    return [saved[3], *grads]


def plain_attention(q, k, v, discarded, bias=0, factors=1):
    """In [..., N, S, D], with two heads for each KV head. The bias is scaled too."""
    k, v = k.repeat_interleave(2, -3), v.repeat_interleave(2, -3)
    return (((q @ k.mT + bias) * 0.3).masked_fill(discarded, -INF).softmax(-1) * factors) @ v


AHEAD = torch.arange(16) - torch.arange(8)[:, None]
FROM_BNSD = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
}


@pytest.mark.parametrize(
    ("layout", "settings", "discarded"),
    [
        *((layout, {}, AHEAD > 0) for layout in FROM_BNSD),
        ("BSND", {"mode": 3}, AHEAD > 8),
        ("BSND", {"mode": 4, "window": (2, 1)}, (AHEAD > 9) | (AHEAD < 6)),
        ("BSND", {"mode": 1, "mask": AHEAD % 3 == 1}, AHEAD % 3 == 1),
        ("BSND", {"mode": 0, "mask": ((AHEAD == -1) | (AHEAD > 0)).repeat(2, 1, 1, 1)}, (AHEAD == -1) | (AHEAD > 0)),
        ("BSND", {"mode": 0, "mask": None}, AHEAD > 99),
    ],
)
def test_flash_attention(card, layout, settings, discarded):
    q, k, v = leaf(2, 4, 8, 32), leaf(2, 2, 16, 32), leaf(2, 2, 16, 16)
    dy, grads, _ = gradients(y := plain_attention(q, k, v, discarded), q, k, v)
    arrange = FROM_BNSD[layout]
    actual = attention(card, *map(arrange, (q, k, v, dy)), layout=layout, **settings)
    close(actual, [arrange(x) for x in (y, *grads)])


def test_flash_attention_adds_the_bias_before_scaling_and_drops_by_bits(card):
    q, k, v, bias = leaf(2, 4, 8, 16), leaf(2, 2, 16, 16), leaf(2, 2, 16, 16), torch.randn(1, 4, 8, 16)
    drop_mask = torch.randint(256, (2, 4, 8, 2), dtype=U8)
    kept = (drop_mask[..., None] >> torch.arange(8) & 1).flatten(3)
    dy, grads, _ = gradients(y := plain_attention(q, k, v, AHEAD > 0, bias, kept / 0.8), q, k, v)
    close(attention(card, q, k, v, dy, layout="BNSD", bias=bias, drop_mask=drop_mask, keep=0.8), [y, *grads])


def test_packed_flash_attention(card):
    q, k, v = leaf(8, 4, 16), leaf(11, 2, 16), leaf(11, 2, 16)
    discarded = torch.block_diag(torch.ones(3, 3).tril(), torch.ones(0, 1), torch.ones(5, 7).tril(2)) == 0
    y = plain_attention(*(x.transpose(0, 1) for x in (q, k, v)), discarded).transpose(0, 1)
    dy, grads, _ = gradients(y, q, k, v)
    close(attention(card, q, k, v, dy, layout="TND", rows=(8, 4), ends=((3, 3, 8), (3, 4, 11)), mode=3), [y, *grads])


def rows_attention(card, size=16, kv_heads=2, kv_dtype=F32, **settings):
    kv = zeros(2, 8, kv_heads, size, dtype=kv_dtype)
    attention(card, zeros(2, 8, 4, size), kv, kv, **settings)


def packed_attention(card, q_ends, kv_ends, **settings):
    x = zeros(8, 4, 16)
    attention(card, x, x, x, layout="TND", rows=(8, 4), ends=(q_ends, kv_ends), mode=3, **settings)


def rope(card, shape, table):
    card.aclnn("RotaryPositionEmbedding", zeros(*shape), zeros(*table), zeros(*table), 0, zeros(*shape))


def permute(card, chosen, is_padded=False):
    card.aclnn("MoeTokenPermute", X, chosen, 0, is_padded, zeros(chosen.numel(), 4), chosen.flatten().to(I32))


REFUSALS = {
    "no such kernel: Teleport": lambda card: card.aclnn("Teleport", X),
    "2 arguments other than floats, not 1": lambda card: card.aclnn("Neg", X),
    "x is given": lambda card: card.aclnn("Neg", None, blank(X)),
    "x is a live handle": lambda card: card.aclnn("Neg", 12345, blank(X)),
    "are on the card": lambda card: calls.run_aclop(card.device, "Neg", [[8, 0, [2], None, "x"]], [], {}),
    r"shape \[3, 4\], not \[4, 3\]": lambda card: card.aclnn("Neg", X, zeros(4, 3)),
    "do not fit together": lambda card: card.aclnn("Mm", X, X, blank(X), 0),
    "stored as floats": lambda card: card.aclnn("InplaceAdd", zeros(3, 4, dtype=I32), X, Scalar(1)),
    "variable and term have one dtype": lambda card: card.aclop("AssignAdd", [X, X.to(BF16)], [blank(X)]),
    "variable and value have one dtype": lambda card: card.aclop("Assign", [X, X.to(F16)], [blank(X)]),
    "indices, 1 to 3, are within": lambda card: card.aclop("GatherV2", [X, ROWS + 1, 0], [blank(X)]),
    "indices, -1 to 1, are within": lambda card: card.aclop("GatherV2", [X, ROWS - 1, 0], [blank(X)]),
    "slice 2:4 is within 3": lambda card: card.aclop("Slice", [X, [2, 0], [2, 4]], [zeros(2, 4)]),
    "q and k have one dtype": lambda card: rows_attention(card, kv_dtype=BF16),
    "head size, 24": lambda card: rows_attention(card, size=24),
    "head size, 528": lambda card: rows_attention(card, size=528),
    "KV heads divide": lambda card: rows_attention(card, kv_heads=3),
    "head_num, 2": lambda card: rows_attention(card, heads=2),
    "keep_prob is in": lambda card: rows_attention(card, keep=0.0),
    "mask is bool or uint8": lambda card: rows_attention(card, mask=zeros(8, 8), mode=0),
    "there is a mask": lambda card: rows_attention(card, mask=None),
    "2048, 2048": lambda card: rows_attention(card, mask=zeros(8, 8, dtype=U8)),
    "beyond pre_tokens": lambda card: rows_attention(card, mask=zeros(8, 8, dtype=U8), mode=0),
    "band .* is not empty": lambda card: rows_attention(card, window=(-3, 1), mode=4),
    r"mask is \[S1, S2\]": lambda card: rows_attention(card, mask=zeros(1, 4, 8, 8, dtype=U8), mode=0),
    "the bias is": lambda card: rows_attention(card, bias=zeros(2, 1, 8, 8)),
    "the dropout mask is": lambda card: rows_attention(card, keep=0.5, drop_mask=zeros(2, 4, 8, 8, dtype=U8)),
    "lengths end at T": lambda card: packed_attention(card, (3, 7), (3, 8)),
    "one size, 1 to 1,024": lambda card: packed_attention(card, (8,) * 1025, (8,) * 1025),
    "has a query has a key": lambda card: packed_attention(card, (4, 8), (8, 8)),
    "more queries than keys": lambda card: packed_attention(card, (4, 8), (3, 8)),
    "discards everything": lambda card: packed_attention(card, (8,), (8,), mask=torch.ones_like(TILE)),
    "ends is int64": lambda card: grouped(card, X, zeros(1, 4, 4), torch.tensor([3], dtype=I32), blank(X)),
    "transposed just in": lambda card: grouped(card, X, zeros(4, 4), torch.tensor([4]), zeros(1, 3, 4), 2),
    "never falls": lambda card: grouped(card, X, zeros(3, 4, 4), torch.tensor([2, 1, 3]), blank(X)),
    "ends at the number of rows": lambda card: grouped(card, X, zeros(1, 4, 4), torch.tensor([2]), blank(X)),
    "1,024 groups": lambda card: grouped(card, X, zeros(1025, 4, 4), torch.full([1025], 3), blank(X)),
    "65,535": lambda card: grouped(card, X, zeros(1, 4, 65536), torch.tensor([3]), zeros(3, 65536)),
    "1 to 512 experts": lambda card: permute(card, zeros(3, 513, dtype=I32)),
    "each index is at least 0": lambda card: permute(card, ROWS - 1),
    "padded_mode": lambda card: permute(card, ROWS, is_padded=True),
    "each row once": lambda card: card.aclnn("MoeTokenUnpermute", X, ROWS.to(I32), None, False, None, blank(X)),
    "gain has x's dtype": lambda card: card.aclnn("RmsNorm", X, X[0].to(BF16), 1e-5, blank(X), zeros(3, 1)),
    "x's last axes": lambda card: card.aclnn("RmsNorm", X, zeros(1), 1e-5, blank(X), zeros(3, 1)),
    "rstd is float32": lambda card: card.aclnn("RmsNorm", X, X[0], 1e-5, blank(X), zeros(3, 1, dtype=F16)),
    "below 896": lambda card: rope(card, (1, 2, 2, 896), (1, 2, 1, 896)),
    "B and N are below": lambda card: rope(card, (1, 2, 1000, 2), (1, 2, 1, 2)),
    "cos and sin are": lambda card: rope(card, (2, 3, 4, 2), (1, 3, 4, 2)),
    "is even": lambda card: card.aclnn("SwiGlu", X, 0, zeros(1, 4)),
    "weight and grad have one dtype": lambda card: adamw(card, X, X, X, X.to(BF16), ROWS[:1]),
    "step is int64 or float32": lambda card: adamw(card, X, X, X, X, zeros(1, dtype=I32)),
    "gradient have one shape": lambda card: adamw(card, X, X, X, X[0], ROWS[:1]),
    "first-generation .* no bfloat16": lambda _: Card("Ascend910A").aclnn("Cast", X, 27, X.to(BF16)),
    "first-generation .* no FlashAttentionScore": lambda _: rows_attention(Card("Ascend910A")),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_the_card_refuses(card, message):
    with pytest.raises(CardError, match=message):
        REFUSALS[message](card)


@pytest.mark.parametrize("dtype", [F16, BF16, F32])
def test_saturating_arithmetic_stores_the_largest_number(dtype):
    largest = torch.finfo(dtype).max
    x = torch.tensor([largest, -largest, torch.nan, 1], dtype=dtype)
    plain, saturating = Card(), Card(saturation_is_requested=True)
    assert plain.aclnn("Mul", x, x.abs(), blank(x))[:2].tolist() == [INF, -INF]
    assert saturating.aclnn("Mul", x, x.abs(), blank(x)).tolist() == [largest, -largest, 0, 1]
    assert saturating.device.has_overflowed and not plain.device.has_overflowed


def test_moves_pass_infinities_on_and_the_flag_stays_up_until_cleared():
    card, x = Card("Ascend910A"), torch.tensor([INF, 1])

    def has_overflowed():
        return bool(card.aclop("NPUGetFloatStatusV2", [], [zeros(8, dtype=I32)]).any())

    assert card.aclnn("SWhere", x > 1, x, -x, blank(x)).tolist() == [INF, -1]
    assert card.aclop("Assign", [zeros(2), x], [blank(x)]).tolist() == [INF, 1]
    assert not has_overflowed()
    card.aclnn("InplaceCopy", narrow := zeros(1, dtype=F16), torch.tensor([1e6]))
    card.aclnn("Neg", X, blank(X))
    assert narrow.item() == 65504 and has_overflowed()
    card.aclop("NPUClearFloatStatusV2", [], [])
    assert not has_overflowed()


def test_descriptions_are_short_and_never_fail(card):
    words, floats = card.registers([[X.to(BF16), X], Scalar(0.5), -1, tuple(range(999))])
    words.append([1, {"tensor": [0, 99, [2], [1], 0, 1]}])
    described = calls.describe_aclnn(card.device, words, floats)
    assert described.startswith("([bfloat16[3, 4], float32[3, 4]], 0.5, -1, [0, 1, ") and len(described) < 150
    described = calls.describe_aclop(card.device, [card.operand([7] * 99), None], [card.operand(X)], {"axis": 1})
    assert described == "(int64[99], None) -> (float32[3, 4]) axis=1"
