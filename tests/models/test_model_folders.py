"""A model folder means what it means to transformers, or is refused. Only one tiny model is compiled here."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from helpers import cpu_engine, random_samples, ready_job, small_recipe, torch_loss, torch_model
from weight_helpers import (
    DYNAMIC,
    SETTINGS,
    assert_same,
    assert_slices_agree,
    counting_model,
    edit_config,
    job_for,
    loaded,
    save_at_mp,
    save_ckpt,
)

from mindtrain.checkpoint.importing import ImportedWeights, open_file, tensors_in
from mindtrain.checkpoint.sources import specs_of
from mindtrain.checkpoint.tensor_file import StoredTensor, open_tensors
from mindtrain.errors import InputError
from mindtrain.models.selection import choose_model
from mindtrain.tasks.predicting import longest_text

WEIGHTS = Path("model/model.safetensors")


def add_tensors(tensors):
    safetensors.torch.save_file(safetensors.torch.load_file(WEIGHTS) | tensors, "edited", {"format": "pt"})
    Path("edited").replace(WEIGHTS)


def config_for(**settings):
    return choose_model(small_recipe(".", [], {f"{SETTINGS}.{key}": value for key, value in settings.items()})).config


def test_two_sets_of_weights_are_refused_until_one_is_named():
    sharded, single = torch_model("qwen3"), torch_model("qwen3", "other", initializer_range=0.3)
    sharded.save_pretrained("model", max_shard_size="40KB")
    shutil.copy("other/model.safetensors", WEIGHTS)
    with pytest.raises(InputError, match="two sets of weights: model.safetensors, and .* model.safetensors.index.json"):
        job_for(".")
    assert_same(loaded(job_for(".", load_checkpoint=str(WEIGHTS))), single)
    assert_same(loaded(job_for(".", load_checkpoint=f"{WEIGHTS}.index.json")), sharded)


def test_an_index_is_never_read_as_naming_another_file():
    torch_model("qwen3", "model")
    Path(f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": {"a": "older/model.safetensors"}}))
    with pytest.raises(InputError, match="beside it, not .*older/model.safetensors"):
        job_for(".")


def test_an_adapter_is_never_passed_over():
    base = torch_model("qwen3", "model")
    Path("model/adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(InputError, match="adapter_config.json describes a PEFT adapter"):
        job_for(".")
    assert_same(loaded(job_for(".", load_checkpoint=str(WEIGHTS))), base)
    Path("model/config.json").unlink()
    with pytest.raises(InputError, match="holds a PEFT adapter and no model"):
        job_for(".")


@pytest.mark.parametrize("family", ["llama", "bloom", "gpt2"])
def test_a_head_beside_a_tied_embedding_must_equal_it(family):
    head = torch_model(family, "model", vocab_size=1100).get_input_embeddings().weight.detach().clone()
    add_tensors({"lm_head.weight": head})
    job_for(".")
    head[-1, -1] += 1
    add_tensors({"lm_head.weight": head})
    with pytest.raises(InputError, match="tie_word_embeddings: .* lm_head.weight that differs") as refusal:
        job_for(".")
    assert ("tie_word_embeddings to False" in str(refusal.value)) == (family == "llama")
    if family == "llama":
        untied = job_for(".", **{f"{SETTINGS}.tie_word_embeddings": False})
        np.testing.assert_array_equal(loaded(untied)["lm_head.weight"], head)


def test_a_spare_tensor_is_refused_unless_it_is_harmless_or_named():
    model = torch_model("qwen3", "model")
    harmless = ("model.layers.0.self_attn.rotary_emb.inv_freq", "exp_avg_sq.model.norm.weight", "global_step")
    add_tensors({name: torch.ones(2) for name in harmless})
    assert_same(loaded(job_for(".")), model)
    with pytest.raises(InputError, match="11 tensor.* no place for: model.layers.1"):
        job_for(".", **{f"{SETTINGS}.num_hidden_layers": 1})
    job_for(".", **{f"{SETTINGS}.num_hidden_layers": 1, f"{SETTINGS}.ignore_tensors": [r"layers\.1\."]})
    add_tensors({"model.layers.1.mlp.up_proj.weight_scale": torch.ones(1)})
    with pytest.raises(InputError, match="no place for: model.layers.1.mlp.up_proj.weight_scale"):
        job_for(".")


def fuse_experts():
    """As transformers 5 converts them: stack each projection over the experts, then join gate and up by rows."""
    tensors = safetensors.torch.load_file(WEIGHTS)
    for experts in ("model.layers.0.mlp.experts", "model.layers.2.mlp.experts"):
        gate, up, down = (
            torch.stack([tensors.pop(f"{experts}.{number}.{kind}_proj.weight") for number in range(6)])
            for kind in ("gate", "up", "down")
        )
        tensors |= {f"{experts}.gate_up_proj": torch.cat([gate, up], dim=1), f"{experts}.down_proj": down}
    safetensors.torch.save_file(tensors, "fused", {"format": "pt"})
    Path("fused").replace(WEIGHTS)
    edit_config("num_experts", num_local_experts=6)


def test_fused_experts_load_and_a_rank_reads_only_its_own(monkeypatch):
    model = counting_model("qwen3_moe", "model")
    fuse_experts()
    job = job_for(".")
    assert_same(loaded(job), model)
    assert_slices_agree(job.weights, job.weights, specs_of(job.meta_model), 2)

    sizes, fill = [], StoredTensor._fill
    monkeypatch.setattr(StoredTensor, "_fill", lambda *given: sizes.append(given[1].size) or fill(*given))
    part = job.weights.read("layers.2.mlp.experts.gate_up", ((3, 5), (0, 32), (0, 2), (12, 24)))
    expected = model.model.layers[2].mlp.experts[4].up_proj.weight[12:].T
    np.testing.assert_array_equal(part[1, :, 1], expected.detach())
    assert sum(sizes) == part.size


def test_fused_experts_that_are_stored_transposed_are_refused():
    torch_model("qwen3_moe", "model")
    fuse_experts()
    add_tensors({"model.layers.0.mlp.experts.gate_up_proj": torch.zeros(6, 32, 48)})
    with pytest.raises(InputError, match=r"gate_up_proj is \[6, 32, 48\], not \[6, 48, 32\]"):
        job_for(".")


def test_rope_scaling_added_to_a_transformers_5_config_wins_and_keeps_the_base():
    torch_model("qwen3").config.save_pretrained("model")
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}
    edit_config("rope_theta", rope_parameters={"rope_type": "default", "rope_theta": 1e6}, rope_scaling=yarn)
    config = config_for()
    assert (config.rope_theta, config.rope_scaling.rope_type, config.rope_scaling.factor) == (1e6, "yarn", 2)
    edit_config(rope_parameters=yarn | {"rope_theta": 1e6, "factor": 8.0}, rope_scaling=None)
    assert config_for().rope_scaling.factor == 8
    edit_config(rope_scaling=yarn | {"rope_theta": 5e5})
    with pytest.raises(InputError, match="rope_theta and rope_scaling in config.json disagree"):
        config_for()


def test_a_checkpoint_with_more_layers_than_the_model_is_refused():
    save_at_mp(job_for(".", **{f"{SETTINGS}.num_hidden_layers": 2}), Path("saved"), 1)
    with pytest.raises(InputError, match="no place for: layers.1"):
        job_for(".", load_checkpoint="saved")


def test_only_a_reward_model_does_without_the_other_kind_of_head():
    torch_model("qwen3", "model")
    pair = {"chosen_input_ids": [5, 6], "rejected_input_ids": [5, 7]}
    meta_model = ready_job(small_recipe(".", [pair], {"model.arch.type": "Qwen3RewardModel"})).meta_model
    assert ImportedWeights(meta_model, tensors_in(Path("model")), Path("model")).absent == ["head.score"]
    torch_model("llama", "model", transformers.AutoModelForSequenceClassification, num_labels=1)
    with pytest.raises(InputError, match="no place for: score.weight"):
        job_for(".")


def test_a_reward_model_starts_from_a_language_models_checkpoint():
    torch_model("qwen3", "model")
    save_at_mp(job_for("."), Path("saved"), 1)
    pair = {"chosen_input_ids": [5, 6], "rejected_input_ids": [5, 7]}
    job = ready_job(small_recipe(".", [pair], {"model.arch.type": "Qwen3RewardModel", "load_checkpoint": "saved"}))
    assert job.weights.description == "saved, with head.score random, from seed 0"


def test_integer_weights_and_lfs_pointers_are_refused_before_any_is_read():
    torch_model("qwen3", "model")
    add_tensors({"model.norm.weight": torch.ones(32, dtype=torch.int8)})
    with pytest.raises(InputError, match="model.norm.weight is stored as I8"):
        job_for(".")
    for path in (WEIGHTS, Path("weights.ckpt")):
        path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:ab12\nsize 99\n")
        with pytest.raises(InputError, match="Git LFS pointer"):
            open_file(path)


@pytest.mark.parametrize(
    ("second", "length"),
    [
        ({"dtype": "F16"}, 16),
        ({"shape": [1]}, 16),
        ({"shape": [-2]}, 16),
        ({"data_offsets": [4, 12]}, 12),
        ({"data_offsets": [12, 20]}, 20),
        ({"data_offsets": [-8, 0]}, 8),
        ({"data_offsets": [16, 8]}, 16),
        ({"data_offsets": [8.0, 16.0]}, 16),
        ({}, 20),
    ],
)
def test_a_malformed_safetensors_file_is_refused(second, length):
    def write(changes, size):
        first = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
        header = json.dumps({"a": first, "b": first | {"data_offsets": [8, 16]} | changes}).encode()
        Path("w.safetensors").write_bytes(
            len(header).to_bytes(8, "little") + header + np.arange(size // 4, dtype="<f4").tobytes()
        )
        return Path("w.safetensors")

    assert open_tensors(write({}, 16))["b"].read().tolist() == [2, 3]
    with pytest.raises(InputError, match="w.safetensors is not a valid safetensors file"):
        open_tensors(write(second, length))


def test_a_ckpt_tensor_with_more_bytes_than_its_dtype_needs_is_refused():
    save_ckpt({"w": np.ones(4, np.float32)}, "w.ckpt")
    Path("half.ckpt").write_bytes(Path("w.ckpt").read_bytes().replace(b"Float32", b"Float16"))
    with pytest.raises(InputError, match="w has 16 bytes, but its shape needs 8"):
        open_file(Path("half.ckpt"))


@pytest.mark.parametrize(
    ("family", "changes", "named", "settled_by"),
    [
        ("llama", {"architectures": ["DeepLlamaForCausalLM"]}, "DeepLlamaForCausalLM", {"type": "LlamaConfig"}),
        ("qwen3", {"auto_map": {"AutoModelForCausalLM": "own.Net"}}, "own.Net", {"type": "qwen3"}),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor", None),
        ("qwen3_moe", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor", None),
        ("qwen3", {"rope_parameters": {"rope_theta": 5e5}}, "rope_theta and rope_parameters", None),
        ("qwen3", {"rope_scaling": {"rope_type": "longrope"}}, "rope_scaling.rope_type", None),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "truncate": False}}, "rope_scaling.truncate", None),
        ("qwen3", {"rope_scaling": {"factor": 2}}, "rope_scaling: a factor needs a rope_type", None),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types", None),
        ("qwen3", {"is_causal": False}, "is_causal", None),
        ("qwen3", {"transformers_weights": "best.safetensors"}, "transformers_weights", None),
        ("qwen3", {"mlp_bias": True}, "mlp_bias", {"mlp_bias": False}),
        ("llama", {"hidden_act": "gelu"}, "hidden_act", None),
        ("qwen3_moe", {"routed_scaling_factor": 2.5}, "routed_scaling_factor", {"routed_scaling_factor": 1}),
        ("qwen3_moe", {"moe_expert_capacity_factor": 1.1}, "capacity_factor", {"capacity_factor": None}),
        ("bloom", {"hidden_act": "fast_gelu"}, "hidden_act", {"hidden_act": "fast_gelu"}),
        ("bloom", {"slow_but_exact": True, "pretraining_tp": 2}, "slow_but_exact", None),
        ("bloom", {"tie_word_embeddings": False}, "tie_word_embeddings", None),
        ("gpt2", {"activation_function": "gelu"}, "activation_function", {"hidden_act": "gelu_new"}),
        ("gpt2", {"attn_pdrop": 0.3}, "attn_pdrop", {"dropout_rate": 0}),
        ("gpt2", {"n_inner": 100}, "n_inner", None),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights", None),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx", None),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads", None),
        ("gpt2", {"post_layernorm_residual": True}, "post_layernorm_residual", {"post_layernorm_residual": True}),
    ],
)
def test_a_key_that_changes_the_maths_is_refused_by_name(family, changes, named, settled_by):
    torch_model(family).config.save_pretrained("model")
    config_for()
    edit_config(**changes)
    with pytest.raises(InputError, match=named):
        config_for()
    if settled_by:
        config_for(**settled_by)


def test_another_family_with_llamas_tensors_is_not_built_as_llama():
    transformers.GraniteConfig(residual_multiplier=0.2).save_pretrained("model")
    with pytest.raises(InputError, match="model_type in config.json is 'granite'"):
        config_for(type="LlamaConfig")
    transformers.MistralConfig(sliding_window=8).save_pretrained("model")
    assert config_for(type="LlamaConfig").window_of(0) == 8


def test_a_folder_that_is_named_only_for_its_weights_must_describe_the_same_maths():
    torch_model("qwen3_moe", "model")
    longer = torch_model("qwen3_moe", "longer", rope_theta=5e5)
    with pytest.raises(InputError, match="load_checkpoint: in longer/config.json, rope_theta is 500000.0, not 10000.0"):
        job_for(".", load_checkpoint="longer")
    assert_same(loaded(job_for(".", load_checkpoint="longer", **{f"{SETTINGS}.rope_theta": 5e5})), longer)
    torch_model("qwen3_moe", "partial", partial_rotary_factor=0.5)
    with pytest.raises(InputError, match="checkpoint_name_or_path: config.json has partial_rotary_factor"):
        job_for(".", **{f"{SETTINGS}.checkpoint_name_or_path": "partial"})


def test_keys_that_mean_nothing_to_transformers_change_nothing():
    model = torch_model("llama", "model")
    edit_config(
        architectures=["LLaMAForCausalLM"],
        auto_map={"AutoTokenizer": ["own.Tokenizer", None]},
        pretraining_tp=2,
        partial_rotary_factor=1,
        unsloth_version="2025.1",
        checkpoint_name_or_path="llama2_7b",
    )
    assert_same(loaded(job_for(".")), model)


def test_keys_that_are_left_out_take_transformers_defaults():
    transformers.Qwen3Config(hidden_size=64, num_attention_heads=64, use_sliding_window=True).save_pretrained("model")
    edit_config("head_dim", "num_key_value_heads", "sliding_window")
    theirs, ours = transformers.AutoConfig.from_pretrained("model"), config_for()
    assert (ours.attention.head_dim, ours.attention.kv_heads) == (theirs.head_dim, theirs.num_key_value_heads)
    assert ours.window == theirs.sliding_window


def test_gpt2s_mlp_width_is_read():
    model = torch_model("gpt2", "model", n_inner=96, activation_function="gelu_pytorch_tanh")
    np.testing.assert_array_equal(
        loaded(job_for("."))["transformer.h.1.mlp.c_fc.weight"], model.transformer.h[1].mlp.c_fc.weight.detach()
    )


def test_dynamic_rope_has_transformers_loss_up_to_the_models_length_and_is_refused_past_it():
    reference, samples = torch_model("llama", "model", num_hidden_layers=1, **DYNAMIC), random_samples([16])
    engine, _ = cpu_engine(small_recipe(".", samples))
    assert engine.train(0).asnumpy()[0] == pytest.approx(torch_loss(reference, samples).item(), rel=1e-5)
    with pytest.raises(InputError, match="rope_scaling: dynamic .* 16 positions, but seq_length is 17"):
        job_for(".", **{f"{SETTINGS}.seq_length": 17})


def test_prediction_stays_within_the_length_that_is_exact():
    torch_model("qwen3", "model", **DYNAMIC | {"max_position_embeddings": 200})
    job = job_for(".", run_mode="predict", **{f"{SETTINGS}.seq_length": 300})
    assert longest_text(job.choice, job.task, job.layout) == (200, f"{SETTINGS}.rope_scaling")
