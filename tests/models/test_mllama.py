"""Mllama against transformers: logits, gradients, freezing, and weights in and out."""

import json
import logging
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
import torch
import transformers
from helpers import as_torch_names, cpu_engine, metrics, ready_job, relative_error, save_recipe, values
from mindspore import Tensor
from PIL import Image
from safetensors.numpy import load_file, save_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from vision_helpers import LLAMA3, TEXT, VISION, picture, talk, torch_mllama, vision_recipe
from weight_helpers import save_at_mp

from mindtrain.checkpoint.sources import specs_of
from mindtrain.cli import main
from mindtrain.config.recipe import load_recipe, with_overrides
from mindtrain.errors import InputError
from mindtrain.export.exporting import export
from mindtrain.layers.rope import frequencies
from mindtrain.models.selection import choose_model
from mindtrain.parallel.slices import whole
from mindtrain.training.job import prepare_job

# One image; two side by side; text alone; and two apart, of which the first comes after an answer.
RECORDS = [
    talk("<image>What is this?", "a red circle", image="wide.png"),
    talk("<image><image>And these?", "two", image=["tall.png", "small.png"]),
    talk("What is twice 12?", "24"),
    talk("Hi", "Hello", "<image>?", "blue", "<image>", "green", image=["small.png", "big.png"]),
]
SIZES = {"wide.png": (14, 40), "tall.png": (60, 15), "small.png": (9, 11), "big.png": (50, 45)}
LINEAR = {"rope_type": "linear", "factor": 2}


def from_folder(folder, **settings):
    """Overrides for a model whose sizes all come from a folder."""
    return {
        "run_mode": "finetune",
        "pretrained_model_dir": str(folder),
        "model": {"model_config": {"seq_length": 64, "freeze_vision": False, **settings}},
    }


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mllama")
    for seed, (name, size) in enumerate(SIZES.items()):
        picture(folder / name, *size, seed)
    taps_as_inputs = {"model_config": {"intermediate_layers_indices": [1, 3]}}
    keys = from_folder(folder / "model", vision_model=taps_as_inputs)
    keys |= {"runner_config.batch_size": len(RECORDS), "runner_wrapper.use_clip_grad": False}
    return torch_mllama(folder / "model"), vision_recipe(folder, RECORDS, keys), folder


def torch_results(model, folder, batch):
    """Run each sample alone, on pixels and masks from transformers' processor. Return the logits and the mean loss."""
    processor = transformers.AutoProcessor.from_pretrained(folder / "processor", use_fast=False)
    logits, loss = [], 0
    for row, record in enumerate(RECORDS):
        ids = batch.input_ids[row, : batch.lengths[row, 0]]
        images = [Image.open(folder / name) for name in np.ravel(record.get("image", []))]
        inputs = processor(
            [images] if images else None, processor.decode(ids), add_special_tokens=False, return_tensors="pt"
        )
        assert inputs["input_ids"].tolist() == [ids.tolist()]
        logits.append(model(**inputs, use_cache=False).logits[0])
        labels = torch.tensor(batch.labels[row, : len(ids)]).long()
        loss = loss + torch.nn.functional.cross_entropy(logits[-1], labels, reduction="sum")
    return logits, loss / (batch.labels != -100).sum()


def released_name(name):
    name = name.removeprefix("model.").replace("language_model.", "language_model.model.")
    return name.replace("lm_head", "language_model.lm_head")


@pytest.fixture(scope="module")
def expected(pretrained):
    model, recipe, folder = pretrained
    dataset = ready_job(recipe).datasets["train_dataset"]
    dataset.loader.tokenizer().save_pretrained(folder / "processor")
    batch = dataset.batch(range(len(RECORDS)), np.arange(len(RECORDS)))
    logits, loss = torch_results(model, folder, batch)
    loss.backward()
    gradients = {released_name(name): weight.grad.numpy() for name, weight in model.named_parameters()}
    return batch, [each.detach().numpy() for each in logits], loss.item(), gradients


def assert_gradients_match(engine, state, gradients):
    ours = as_torch_names(engine.model, values(state, "gradient/"))
    for name, gradient in ours.items():
        assert relative_error(gradient, gradients[name]) < 2e-4, name
    return set(ours)


def test_logits_and_gradients_match_in_a_batch_that_mixes_images_and_text(pretrained, expected):
    batch, logits, loss, gradients = expected
    engine, state = cpu_engine(pretrained[1])
    model = engine.model
    hidden, _ = model.backbone.decode(*map(Tensor, model.inputs(batch)[: model.decoded_count]))
    ours = hidden.asnumpy().reshape(len(RECORDS), 64, -1) @ values(state)["head.weight"].T
    for row, theirs in enumerate(logits):
        assert relative_error(ours[row, : len(theirs)], theirs) < 1e-5
    assert engine.train(0).asnumpy()[0] == pytest.approx(loss, rel=1e-5)
    assert assert_gradients_match(engine, state, gradients) == set(gradients)


def test_frozen_weights_have_no_state_and_do_not_move(pretrained, expected):
    frozen = {"model.model_config.stage": 1, "model.model_config.freeze_vision": True}
    engine, state = cpu_engine(with_overrides(pretrained[1], frozen))
    before = values(state)
    engine.train(0).asnumpy()
    cross_layers = tuple(f"language_model.model.layers.{index}." for index in (1, 2))
    training = {name for name in expected[3] if name.startswith(("multi_modal_projector", *cross_layers))}
    assert assert_gradients_match(engine, state, expected[3]) == training
    assert set(as_torch_names(engine.model, values(state, "adam_v/"))) == training
    moved = {name: weight for name, weight in values(state).items() if (weight != before[name]).any()}
    assert set(as_torch_names(engine.model, moved)) == training


@pytest.mark.parametrize(
    ("stage", "freeze_vision", "parts"),
    [(2, True, {"projector", "embedding", "layers", "norm", "head"}), (1, False, {"vision", "projector", "layers"})],
)
def test_the_two_switches_are_independent(stage, freeze_vision, parts):
    keys = {"model.model_config.stage": stage, "model.model_config.freeze_vision": freeze_vision}
    model = prepare_job(load_recipe("mllama/tiny", keys), None, reads_inputs=False).meta_model
    assert {weight.name.split(".")[0] for weight in model.trainable_params()} == parts


def starting_values(job):
    return {name: job.weights.read(name, whole(spec.shape)) for name, spec in specs_of(job.meta_model).items()}


@pytest.fixture(scope="module")
def trained(pretrained):
    """Two steps with the tower frozen, and then a resumed third."""
    _, recipe, folder = pretrained
    keys = {"model.model_config.freeze_vision": True, "do_eval": False, "lr_schedule.lr_end": 1e-2}
    path = save_recipe(with_overrides(recipe, keys), folder / "recipe.yaml")
    assert main(["run", "--config", path, "--epochs", "2"]) == 0
    assert main(["export", str(folder / "output"), str(folder / "export")]) == 0
    assert main(["run", "--config", path, "--epochs", "3", "--resume_training", "True"]) == 0
    return folder


def test_transformers_computes_the_same_from_an_export(pretrained, expected, trained):
    exported = transformers.AutoModelForImageTextToText.from_pretrained(trained / "export")
    losses = [step["loss"] for step in metrics(trained / "output")]
    assert torch_results(exported, trained, expected[0])[1].item() == pytest.approx(losses[2], rel=1e-5)
    assert losses[2] < losses[0] - 1
    assert exported.config.vision_config.intermediate_layers_indices == [0, 2]
    assert exported.config.text_config.max_position_embeddings == 131072
    assert 329 in exported.generation_config.eos_token_id, "generation must stop at the end of a turn"
    processor = transformers.AutoProcessor.from_pretrained(trained / "export", use_fast=False)
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}]
    prompt = processor.apply_chat_template(question, add_generation_prompt=True)
    assert processor.decode(expected[0].input_ids[0]).startswith(f"{prompt}a red circle<|eot_id|>")


def test_an_export_is_read_back_with_the_same_taps(trained, caplog):
    choice = choose_model(load_recipe("mllama/tiny", from_folder(trained / "export")))
    assert choice.config.vision.intermediate_layers_indices == [1, 3]
    with caplog.at_level(logging.WARNING):
        export(trained / "output", Path("again"))
    assert "transformers 4.57, which taps layers' outputs: intermediate_layers_indices [1, 3]" in caplog.text


@pytest.mark.parametrize(
    ("version", "stated", "taps"),
    [
        ("4.45.0.dev0", None, [0, 2]),
        ("4.54.1", None, [0, 2]),
        ("4.55.0", None, None),
        ("4.57.1", None, None),
        ("4.57.1", "inputs", [0, 2]),
        ("4.45.0", "outputs", [1, 3]),
        ("4.45.0", "output", None),
    ],
)
def test_taps_that_could_be_inputs_or_outputs_are_refused(pretrained, version, stated, taps):
    published = json.loads((pretrained[2] / "model" / "config.json").read_text()) | {"transformers_version": version}
    published["vision_config"] |= {"intermediate_layers_are": stated} if stated else {}
    Path("config.json").write_text(json.dumps(published))
    recipe = load_recipe("mllama/tiny", from_folder("."))
    if taps:
        assert choose_model(recipe).config.vision.intermediate_layers_indices == taps
    else:
        with pytest.raises(InputError, match=rf"{VISION}.intermediate_layers_indices: .*\[0, 2\].* or to \[1, 3\]"):
            choose_model(recipe)


def test_a_tap_before_the_first_layer_is_exported_only_as_an_approximation(pretrained):
    job = ready_job(with_overrides(pretrained[1], {f"{VISION}.intermediate_layers_indices": [0, 3]}))
    saved = save_at_mp(job, Path("saved"), 1)
    with pytest.raises(InputError, match="cannot tap the input of layer 0.*--approximate"):
        export(saved, Path("near"))
    export(saved, Path("near"), approximate=True)
    assert transformers.AutoConfig.from_pretrained("near").vision_config.intermediate_layers_indices == [0, 2]
    export(saved, Path("upstream"), upstream_names=True)
    exact = choose_model(load_recipe("mllama/tiny", from_folder("upstream")))
    assert exact.config.vision.intermediate_layers_indices == [0, 3]


UPSTREAM_NAMES = {
    "language_model.model.embed_tokens.weight": "language_model.model.tok_embeddings.embedding_weight",
    "language_model.model.norm.weight": "language_model.model.norm_out.weight",
    "language_model.lm_head.weight": None,
    "multi_modal_projector.bias": None,
    **{
        f"language_model.model.layers.{theirs}": f"language_model.model.layers.{upstream}"
        for theirs, upstream in {
            "0.self_attn.o_proj.weight": "0.attention.wo.weight",
            "0.input_layernorm.weight": "0.attention_norm.weight",
            "0.mlp.gate_proj.weight": "0.feed_forward.w1.weight",
            "0.mlp.down_proj.weight": "0.feed_forward.w2.weight",
            "1.mlp.up_proj.weight": "1.feed_forward.w3.weight",
            "1.post_attention_layernorm.weight": "1.ffn_norm.weight",
            "1.cross_attn.k_proj.weight": "1.attention.wk.weight",
            "1.cross_attn.q_norm.weight": "1.attention.wq_norm.weight",
            "1.cross_attn_attn_gate": "1.cross_attn_attn_gate",
            "1.cross_attn_mlp_gate": "1.cross_attn_ff_gate",
        }.items()
    },
    **{
        f"vision_model.{name}{theirs}": f"vision_model.{name}{upstream}"
        for name, theirs, upstream in [
            ("layernorm_pre", ".bias", ".beta"),
            ("transformer.layers.2.post_attention_layernorm", ".weight", ".gamma"),
            ("global_transformer.layers.0.self_attn.q_proj.weight", "", ""),
            ("gated_positional_embedding.tile_embedding", ".weight", ".embedding_table"),
            ("gated_positional_embedding.embedding", "", ""),
            ("post_tile_positional_embedding.embedding", ".weight", ".embedding_table"),
            ("patch_embedding.weight", "", ""),
        ]
    },
}


def test_weights_go_out_and_come_back_under_every_naming(pretrained, trained):
    assert main(["export", str(trained / "output"), "released"]) == 0
    assert main(["export", str(trained / "output"), "upstream", "--names", "mindformers"]) == 0
    released, upstream = load_file("released/model.safetensors"), load_file("upstream/model.safetensors")
    for name, upstream_name in UPSTREAM_NAMES.items():
        np.testing.assert_array_equal(upstream[upstream_name or name], released[name])
    with_cache = upstream | {"cross_init_tensor": np.zeros(3, "f")}
    ms.save_checkpoint([{"name": name, "data": Tensor(value)} for name, value in with_cache.items()], "upstream.ckpt")
    in_memory = {name: released[released_name(name)] for name in pretrained[0].state_dict()}
    save_file(in_memory, "in_memory.safetensors")
    saved = starting_values(ready_job(with_overrides(pretrained[1], {"load_checkpoint": str(trained / "output")})))
    for source in ("released", "upstream", "upstream.ckpt", "in_memory.safetensors"):
        loaded = starting_values(ready_job(with_overrides(pretrained[1], {"load_checkpoint": source})))
        np.testing.assert_equal(loaded, saved)


@pytest.mark.parametrize(
    ("method", "factor", "theta", "scaling"),
    [
        ("None", LLAMA3, 500000, {"rope_type": "default"}),
        (None, 4.0, 500000, {"rope_type": "default"}),
        ("PI", 4.0, 500000, {"rope_type": "linear", "factor": 4.0}),
        ("NTK", LLAMA3, 4000000, {"rope_type": "default"}),
        ("LLAMA3", LLAMA3, 500000, {"rope_type": "llama3", **LLAMA3}),
    ],
)
def test_every_extend_method(method, factor, theta, scaling):
    keys = {f"{TEXT}.extend_method": method, f"{TEXT}.scaling_factor": factor}
    config = choose_model(load_recipe("mllama/tiny", keys)).config
    theirs = transformers.LlamaConfig(head_dim=16, rope_theta=theta, rope_scaling=scaling)
    expected = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](theirs, "cpu")[0]
    np.testing.assert_allclose(frequencies(16, config.rope_theta, config.rope_scaling), expected, rtol=1e-5)


def test_the_full_size_recipe_has_the_released_models_shapes():
    job = prepare_job(load_recipe("mllama/finetune_11b", {"pretrained_model_dir": ""}), None, reads_inputs=False)
    text = {"rope_scaling": {"rope_type": "default"}}
    with torch.device("meta"):
        model = transformers.MllamaForConditionalGeneration(transformers.MllamaConfig({"image_size": 560}, text))
    table, ours = job.meta_model.weight_table, {}
    for name, spec in specs_of(job.meta_model).items():
        ours |= dict.fromkeys(table.stored_as(name).names, table.stored_as(name).unstack(spec.shape)[1])
    assert ours == {released_name(name): tuple(weight.shape) for name, weight in model.named_parameters()}


def config_of(**settings):
    sizes = dict(type="MllamaConfig", vocab_size=8, hidden_size=8, intermediate_size=8, num_heads=2, num_layers=40)
    return choose_model(load_recipe("mllama/tiny", {"model": {"model_config": sizes | settings}})).config


@pytest.mark.parametrize("place", ["vision", "vision_config"])
def test_the_towers_keys_take_effect_under_its_other_names(place):
    tower = config_of(**{place: {"hidden_size": 64}}, vision_model={"model_config": {"patch_size": 7}}).vision
    assert (tower.hidden_size, tower.patch_size) == (64, 7)


def test_a_config_object_keeps_its_tower_in_a_recipe():
    config = config_of(vision_config={"hidden_size": 64})
    assert choose_model(load_recipe("mllama/tiny", {"model.model_config": config})).config.vision.hidden_size == 64


def test_the_context_length_is_also_read_in_transformers_spelling():
    keys = {"max_position_embeddings": 4096}
    assert config_of(**keys).max_position_embedding == config_of(text_config=keys).max_position_embedding == 4096


def test_mindformers_rope_keys_drop_nothing_that_is_written():
    for keys in ({"scaling_factor": 1.0}, {"extend_method": "None"}, {"extend_method": "NTK"}):
        assert config_of(rope_scaling=LINEAR, **keys).rope_scaling.factor == 2
    with pytest.raises(InputError, match="scaling_factor: it needs an extend_method"):
        config_of(scaling_factor=4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({f"{VISION}.patch_sise": 4}, f"{VISION}.patch_sise: unknown key. Did you mean 'patch_size'?"),
        ({f"{TEXT}.n_kv_head": 4}, f"{TEXT}.n_kv_head: unknown key. Did you mean 'n_kv_heads'?"),
        ({"model.model_config.stage": 3}, "model.model_config.stage: should be 1 or 2"),
        ({"model.model_config.text_model.arch.type": "Llama"}, "text_model.arch.type: should be MllamaForCausalLM"),
        ({"model.model_config.vision_model": 3}, "model.model_config.vision_model: should be a mapping"),
        ({"model.model_config.vision.junk": 1}, f"{VISION}.junk: unknown key"),
        ({"model.model_config.text.hidden_size": 64}, "model.model_config.text: unknown key"),
        ({f"{TEXT}.vision.hidden_size": 64}, f"{TEXT}.vision: the vision tower's keys belong under {VISION}"),
        ({"model.model_config.vision.hidden_size": 64}, f"hidden_size: it is 64, but {VISION}.hidden_size is 32"),
        ({"model.model_config.text_config.num_hidden_layers": 3}, "text_config.num_hidden_layers: it is 3, but"),
        ({f"{TEXT}.rope_scaling": LINEAR}, f"{TEXT}.rope_scaling: extend_method LLAMA3 sets it too"),
        ({f"{VISION}.vision_output_dim": 64}, "vision_output_dim should be hidden_size x (taps + 1), which is 96"),
        ({f"{VISION}.intermediate_layers_indices": [1, 3]}, "intermediate_layers_indices has 3, past 2 layers"),
        ({f"{VISION}.max_num_tiles": 2}, "supported_aspect_ratios should be all grids"),
        ({f"{TEXT}.cross_attention_layers": [2]}, f"{TEXT}: cross_attention_layers has 2, but the last layer is 1"),
        ({f"{TEXT}.extend_method": "YARN"}, f"{TEXT}.extend_method: should be 'None', 'PI', 'NTK' or 'LLAMA3'"),
        ({f"{TEXT}.scaling_factor": 8}, f"{TEXT}.scaling_factor: LLAMA3 needs a mapping"),
        ({f"{VISION}.image_size": 32}, "model_transform_template.image_size: it is 16, but the vision model's is 32"),
        ({"model.model_config.seq_length": 32}, "max_length: it is 64, but model.model_config.seq_length is 32"),
        ({f"{VISION}.num_attention_heads": 1}, "does not divide the vision model's num_attention_heads 1"),
        ({"train_dataset_task.type": "CausalLanguageModelDataset"}, "takes the rows of ModalToTextSFTDataset"),
        ({"model": {"model_config": {"type": "llama", "vocab_size": 8, "num_layers": 1, "hidden_size": 8,
          "intermediate_size": 8, "num_heads": 2}}}, "a model of LlamaConfig takes no images"),
    ],
)  # fmt: skip
def test_mistakes_name_their_key(overrides, message):
    with pytest.raises(InputError) as refusal:
        prepare_job(load_recipe("mllama/tiny", overrides), None, reads_inputs=False).problems.raise_any()
    assert message in str(refusal.value)
