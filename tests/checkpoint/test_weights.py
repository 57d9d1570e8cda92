"""Importing, slicing and exporting weights. No model is compiled here."""

import json
import shutil
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from helpers import FAMILIES, torch_model
from weight_helpers import assert_same, assert_slices_agree, counting_model, job_for, loaded, save_at_mp, save_ckpt

from mindtrain.checkpoint.loading import Checkpoint
from mindtrain.checkpoint.manifest import read_manifest, save_manifest
from mindtrain.checkpoint.sources import specs_of
from mindtrain.errors import InputError
from mindtrain.export.exporting import export
from mindtrain.parallel.slices import as_index, whole


@pytest.mark.parametrize("integrate", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_saved_at_mp_2_loads_at_mp_1_and_4_and_exports_bit_for_bit(tmp_path, family, integrate):
    model = counting_model(family, tmp_path / "model")
    job = job_for(tmp_path)
    folder = save_at_mp(job, tmp_path / "saved", 2, integrate)
    assert len(list(folder.glob("*.safetensors"))) == (1 if integrate else 2)
    assert_same(loaded(job_for(tmp_path, load_checkpoint=str(folder))), model)
    assert_slices_agree(Checkpoint(folder), job.weights, specs_of(job.meta_model), 4)
    export(folder, tmp_path / "exported", shard_bytes=40_000)
    assert (tmp_path / "exported" / "model.safetensors.index.json").exists()
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    assert_same({name: weight.detach().numpy() for name, weight in exported.named_parameters()}, model)
    assert (
        exported.config.rope_scaling is None
        or exported.config.rope_scaling.items() >= model.config.rope_scaling.items()
    )


def test_export_folds_the_router_scale_and_rounds_to_the_recipes_dtype(tmp_path):
    model = torch_model("qwen3_moe", tmp_path / "model", norm_topk_prob=False)
    keys = {
        "routed_scaling_factor": 1.5,
        "moe_router_pre_softmax": False,
        "params_dtype": "bf16",
        "capacity_factor": 3.0,  # 6 experts over 2 choices, so none is ever full
    }
    job = job_for(tmp_path, **{f"model.model_config.{key}": value for key, value in keys.items()})
    export(save_at_mp(job, tmp_path / "saved", 1), tmp_path / "exported")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported", dtype="auto")
    assert exported.config.norm_topk_prob and exported.dtype == torch.bfloat16
    for (name, before), after in zip(model.named_parameters(), exported.parameters()):
        assert torch.equal(after, (before * (1.5 if "experts" in name and "down" in name else 1)).bfloat16()), name
    with pytest.raises(InputError, match="already exists and is not empty"):
        export(tmp_path / "saved", tmp_path / "model")


def test_an_export_stops_generating_at_the_eos_that_was_trained(tmp_path):
    torch_model("llama", tmp_path / "model", eos_token_id=2)
    manifest = save_at_mp(job_for(tmp_path), tmp_path / "saved", 1) / "manifest.json"
    saved = read_manifest(manifest)
    saved.model.special_ids["eos_token_id"] = 7
    save_manifest(manifest, saved)
    export(tmp_path / "saved", tmp_path / "exported")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "exported").eos_token_id == [7, 2]


def test_a_sharded_bfloat16_folder_loads_exactly(tmp_path):
    model = torch_model("qwen3_moe").bfloat16()
    model.save_pretrained(tmp_path / "model", max_shard_size="20KB")
    assert_same(loaded(job_for(tmp_path)), model)


def test_an_experts_random_matrix_is_the_same_however_it_is_cut(tmp_path):
    sizes = dict(FAMILIES["qwen3_moe"], type="qwen3_moe", hidden_size=1000, moe_intermediate_size=600, num_experts=2)
    source = job_for(tmp_path, **{f"model.model_config.{key}": value for key, value in sizes.items()}).weights
    name, region = "layers.0.mlp.experts.gate_up", ((1, 2), (100, 777), (0, 2), (300, 600))
    values = source.read(name, whole((2, 1000, 2, 600)))
    np.testing.assert_array_equal(source.read(name, region), values[as_index(region)])
    assert (values.std(), (abs(values) < 0.1).mean()) == pytest.approx((0.1, 0.6827), rel=0.005)
    # Of independent values, the largest singular value is near std x (sqrt(rows) + sqrt(columns)). Repeats raise it.
    assert np.linalg.norm(values.reshape(2000, 1200), 2) == pytest.approx(0.1 * (2000**0.5 + 1200**0.5), rel=0.02)


def test_random_weights_depend_on_the_seed_and_not_on_the_slicing(tmp_path):
    job = job_for(tmp_path, **{"model.model_config.vocab_size": 100_000})
    assert_slices_agree(job.weights, job.weights, specs_of(job.meta_model), 4)
    head = job.weights.read("head.weight", whole((100_000, 32)))
    assert head.std() == pytest.approx(0.1, rel=0.01) and len(np.unique(head, axis=0)) == 100_000
    assert (job_for(tmp_path, seed=1).weights.read("head.weight", ((0, 4), (0, 32))) != head[:4]).all()


def under_upstream_names(model, legacy):
    """Written from MindFormers' layouts: QKV by KV group, gate and up by row, and experts stacked as [in, out]."""
    weights = {name: weight.detach().numpy() for name, weight in model.named_parameters()}
    outside = {
        "model.embed_tokens.weight": "model.tok_embeddings.embedding_weight"
        if legacy
        else "embedding.word_embeddings.weight",
        "model.norm.weight": "model.norm_out.weight" if legacy else "decoder.final_layernorm.weight",
        "lm_head.weight": "lm_head.weight" if legacy else "output_layer.weight",
    }
    result = {theirs: weights[name] for name, theirs in outside.items()}
    for index, layer in enumerate(model.model.layers):
        own = {name.removesuffix(".weight"): weight.detach().numpy() for name, weight in layer.named_parameters()}
        if legacy:
            named = {f"attention.w{kind}.weight": own[f"self_attn.{kind}_proj"] for kind in "qkvo"}
            named |= {
                f"feed_forward.w{number}.weight": own[f"mlp.{kind}_proj"]
                for number, kind in enumerate(["gate", "down", "up"], 1)
            }
            named |= {
                "attention_norm.weight": own["input_layernorm"],
                "ffn_norm.weight": own["post_attention_layernorm"],
            }
            result |= {f"model.layers.{index}.{name}": tensor for name, tensor in named.items()}
            continue
        by_group = [own[f"self_attn.{kind}_proj"].reshape(2, -1, 32) for kind in "qkv"]
        named = {
            "self_attention.linear_qkv.weight": np.concatenate(by_group, 1).reshape(-1, 32),
            "self_attention.linear_proj.weight": own["self_attn.o_proj"],
            "self_attention.q_layernorm.weight": own["self_attn.q_norm"],
            "self_attention.k_layernorm.weight": own["self_attn.k_norm"],
            "input_layernorm.weight": own["input_layernorm"],
            "pre_mlp_layernorm.weight": own["post_attention_layernorm"],
        }
        if "mlp.gate" in own:
            gate, up, down = (
                [own[f"mlp.experts.{e}.{kind}_proj"].T for e in range(6)] for kind in ("gate", "up", "down")
            )
            named |= {"mlp.router.weight": own["mlp.gate"], "mlp.router.fi_accu": np.zeros(6, "f")}
            named |= {
                "mlp.experts.weight1": np.hstack([np.vstack(gate), np.vstack(up)]),
                "mlp.experts.weight2": np.vstack(down),
            }
        else:
            named["mlp.linear_fc1.weight"] = np.stack([own["mlp.gate_proj"], own["mlp.up_proj"]], 1).reshape(-1, 32)
            named["mlp.linear_fc2.weight"] = own["mlp.down_proj"]
        result |= {f"decoder.layers.{index}.{name}": np.ascontiguousarray(tensor) for name, tensor in named.items()}
    return result


@pytest.mark.parametrize("file", ["upstream.ckpt", "upstream.safetensors"])
def test_mindformers_files_load(tmp_path, file, monkeypatch):
    monkeypatch.setattr(ms.train.serialization, "SLICE_SIZE", 7)  # kilobytes: large tensors are stored in parts
    model = torch_model("qwen3_moe", tmp_path / "model")
    save_ckpt(
        under_upstream_names(model, legacy=False),
        file,
        format=file.split(".")[1],
        append_dict={"epoch_num": 1},
        crc_check=True,
    )
    job = job_for(tmp_path, load_checkpoint=file)
    assert_same(loaded(job), model)
    assert_slices_agree(job.weights, job_for(tmp_path).weights, specs_of(job.meta_model), 2)


def test_a_legacy_llama_in_a_rank_folder_loads(tmp_path):
    model = torch_model("llama", tmp_path / "model", attention_bias=False, mlp_bias=False, tie_word_embeddings=False)
    (tmp_path / "old" / "rank_0").mkdir(parents=True)
    save_ckpt(under_upstream_names(model, legacy=True), "old/rank_0/llama_rank_0-1_2.ckpt")
    assert_same(loaded(job_for(tmp_path, **{"model.model_config.checkpoint_name_or_path": "old"})), model)


@pytest.mark.parametrize("suffix", ["ckpt", "safetensors"])
def test_per_rank_slices_are_merged_with_their_strategy(tmp_path, suffix):
    from mindspore.train.node_strategy_pb2 import ParallelStrategyMap

    model = torch_model("qwen3", tmp_path / "model")
    tensors = under_upstream_names(model, legacy=False)
    axes = {name: 1 if "proj" in name or "fc2" in name else 0 for name, tensor in tensors.items() if tensor.ndim == 2}
    strategy = ParallelStrategyMap(current_stage=0)
    strategy.parallel_strategy_item.add(node_name="any").parallel_strategys.stage = 0
    for name, tensor in tensors.items():
        layout = strategy.parallel_layout_item.add(param_name=name).parallel_layouts
        layout.dev_matrix.add().dim.append(2)
        layout.tensor_map.add().dim.extend(0 if axis == axes.get(name) else -1 for axis in range(tensor.ndim))
        layout.param_split_shape.add()
        layout.indices_offset.add()
        layout.field = layout.opt_weight_shard_step = layout.opt_weight_shard_size = 0
    Path("strategy").mkdir()
    for rank in range(2):
        Path(f"strategy/ckpt_strategy_rank_{rank}.ckpt").write_bytes(strategy.SerializeToString())
        (folder := Path(f"ranks/rank_{rank}")).mkdir(parents=True)
        own = {
            name: np.split(tensor, 2, axes[name])[rank].copy() if name in axes else tensor
            for name, tensor in tensors.items()
        }
        save_ckpt(
            {name: 0 * tensor for name, tensor in own.items()}, folder / f"m_rank_{rank}-9_1.{suffix}", format=suffix
        )
        save_ckpt(own, folder / f"m_rank_{rank}-10_1.{suffix}", format=suffix)
        (folder / "meta.json").write_text(json.dumps({"last_ckpt_file": f"m_rank_{rank}-10_1.{suffix}"}))
    with pytest.raises(InputError, match="src_strategy_path_or_dir: if the ranks"):
        job_for(tmp_path, load_checkpoint="ranks")
    assert_same(
        loaded(job_for(tmp_path, load_checkpoint="ranks", src_strategy_path_or_dir="strategy", auto_trans_ckpt=True)),
        model,
    )


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_unreadable_weights_are_named_and_nothing_is_unpickled(tmp_path):
    model = torch_model("qwen3", tmp_path / "model")
    torch.save(Trap(), "torch.ckpt")
    Path("bin").mkdir()
    shutil.copy("torch.ckpt", "bin/pytorch_model.bin")
    Path("short.safetensors").write_bytes(Path("model/model.safetensors").read_bytes()[:-100])
    save_ckpt(under_upstream_names(model, legacy=False), "whole.ckpt")
    Path("short.ckpt").write_bytes(Path("whole.ckpt").read_bytes()[:-100])
    Path("empty").mkdir()
    expected = {
        "torch.ckpt": "torch.ckpt is a PyTorch pickle",
        "bin": "pytorch_model.bin is a PyTorch pickle",
        "short.safetensors": "short.safetensors is truncated",
        "short.ckpt": "short.ckpt is truncated",
        "empty": "load_checkpoint: empty holds no weights",
    }
    for path, message in expected.items():
        with pytest.raises(InputError, match=message):
            job_for(tmp_path, load_checkpoint=path)
    assert not Path("unpickled").exists()


def test_a_missing_or_misshapen_tensor_is_listed(tmp_path):
    torch_model("qwen3_moe", tmp_path / "model")
    with pytest.raises(
        InputError, match=r"does not fit .* model.layers.1.mlp.gate_proj.weight is \[48, 32\], not \[40, 32\]"
    ):
        job_for(tmp_path, **{"model.model_config.intermediate_size": 40})
    tensors = safetensors.numpy.load_file("model/model.safetensors")
    del tensors["model.layers.2.mlp.experts.5.up_proj.weight"]
    safetensors.numpy.save_file(tensors, "model/model.safetensors")
    with pytest.raises(InputError, match="lacks 1 tensor.*: model.layers.2.mlp.experts.5.up_proj.weight"):
        job_for(tmp_path)


def test_a_flipped_bit_and_a_newer_format_are_refused(tmp_path):
    job = job_for(tmp_path)
    folder = save_at_mp(job, tmp_path / "saved", 2)
    shard = bytearray((folder / "rank_1.safetensors").read_bytes())
    shard[-1] ^= 1
    (folder / "rank_1.safetensors").write_bytes(shard)
    Checkpoint(folder).read("head.weight", ((0, 130), (0, 32)))  # a rank that does not need the piece never reads it
    for region in (((130, 260), (0, 32)), ((129, 131), (0, 32))):
        with pytest.raises(InputError, match="rank_1.safetensors is corrupt: head.weight"):
            Checkpoint(folder).read("head.weight", region)
    manifest = folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 3}))
    with pytest.raises(InputError, match="format 3.*Upgrade mindtrain"):
        Checkpoint(folder)
