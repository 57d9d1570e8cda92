"""Decoding on Ascend: what a token costs, which kernel is chosen, and ALiBi without a bias."""

import json

import mindspore as ms
import numpy as np
import pytest
import torch
from helpers import command, torch_model
from mindspore import Tensor
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from mindtrain.kernels.attention import AttentionShape
from mindtrain.kernels.attention_masks import CachedMask, alibi_slopes
from mindtrain.kernels.cached_attention import FusedCachedAttention, PortableCachedAttention, cached_attention
from mindtrain.kernels.choice import KernelChoice
from mindtrain.rehearsal.cost import count_host_reads
from mindtrain.rehearsal.graph import RankGraph


@pytest.mark.slow
def test_no_count_of_prefill_or_decode_grows_with_the_cache(tmp_path):
    """Bloom has the most that could grow: a bias on every score, and a head size that is padded."""
    torch_model("bloom", "model")
    counts = []
    for slots in (256, 32768):
        recipe = {"run_mode": "predict", "pretrained_model_dir": "model", "predict_batch_size": 4}
        recipe |= {"output_dir": f"out_{slots}", "model": {"model_config": {"seq_length": slots}}}
        (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
        (rank,) = json.loads(command("rehearse", "--json", "--config", tmp_path / "recipe.yaml").stdout)["ranks"]
        # MindSpore copies a tied embedding table with TensorMove. The counts below would show a copy of the cache.
        assert set(rank["slow_operators"]) <= {"TensorMove"}
        assert rank["decode"]["fused_kernels"]["FusedInferAttentionScore"] == 2
        assert count_host_reads(RankGraph(tmp_path / rank["decode"]["graph"])) == {"TensorToTuple": 1}
        figures = ("operators", "non_matmul_output_mib")
        counts.append(([graph[name] for graph in (rank, rank["decode"]) for name in figures], rank["peak_memory_mib"]))
    (small, small_peak), (large, large_peak) = counts
    assert small == large
    # Two layers hold keys and values for 4 rows of 6 heads, each 16 columns of 2 bytes. Nothing else takes more room.
    assert large_peak - small_peak == pytest.approx(2 * 2 * 4 * 6 * 16 * 2 * (32768 - 256) / 2**20, abs=2)


@pytest.mark.parametrize("dtype", [ms.float16, ms.bfloat16])
def test_alibi_keeps_its_accuracy_in_16_bits_at_the_end_of_the_longest_cache(dtype):
    heads, head_dim, slots, nearby = 12, 128, 65536, 600
    mask = CachedMask(slots, tuple(alibi_slopes(heads)))
    alibi = FusedCachedAttention(AttentionShape(heads, head_dim, 1, 1, slots), heads, mask, dtype).alibi
    positions = Tensor(np.arange(slots - nearby, slots, dtype=np.int32))
    of_keys = alibi.of_keys(Tensor(np.zeros((nearby, heads, 1), np.float32)), positions).asnumpy()
    held = of_keys.astype(ms.dtype_to_nptype(dtype))
    scores = np.einsum("snc,nc->ns", held.astype(float), alibi.of_queries.asnumpy()[0].astype(float)) / head_dim**0.5
    expected = build_alibi_tensor(torch.ones(1, nearby), heads, torch.float32)[:, 0].numpy()
    np.testing.assert_allclose(scores - scores[:, :1], expected, rtol=2e-5)


@pytest.mark.parametrize(
    "heads, head_dim, slots, slopes, dtype, note",
    [
        (64, 512, 2**17, (), ms.bfloat16, None),
        (65, 128, 64, (), ms.bfloat16, "65 heads share a KV head"),
        (1, 512, 64, (0.5,), ms.float16, "needs 528 columns"),
        (1, 128, 65537, (0.5,), ms.float16, "ALiBi over 65,537 slots"),
        (1, 128, 64, (), ms.float32, "compute_dtype is float32"),
    ],
)
def test_past_the_kernels_limits_the_portable_form_is_used_with_a_note(heads, head_dim, slots, slopes, dtype, note):
    choice, shape = KernelChoice("Ascend910B1"), AttentionShape(heads, head_dim, 2, 1, slots)
    kernel = cached_attention(choice, shape, 1, CachedMask(slots, slopes), dtype, ms.float32)
    assert type(kernel) is (PortableCachedAttention if note else FusedCachedAttention)
    assert [note in each for each in choice.notes] == [True] * bool(note)
