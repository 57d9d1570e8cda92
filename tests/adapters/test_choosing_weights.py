"""Which weights a recipe's names and patterns adapt, train and freeze, and what `check` makes of that."""

import json
import shlex

import mindspore as ms
import numpy as np
import peft
import pytest
from helpers import VOCAB, random_samples, ready_job, small_recipe, torch_model
from weight_helpers import job_for

from mindtrain.checkpoint.sources import specs_of
from mindtrain.cli import main
from mindtrain.config.files import shipped_recipes
from mindtrain.config.recipe import load_recipe, parse_recipe
from mindtrain.errors import InputError
from mindtrain.layers.weights import stored_specs
from mindtrain.parallel.slices import whole
from mindtrain.planning.memory import MIB, estimate_memory
from mindtrain.tasks.counting import parameter_count, trainable_count, training_flops
from mindtrain.training.job import prepare_job

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ONE_CARD = {"pretrained_model_dir": "", "use_parallel": False, "runner_config.batch_size": 1, "recompute_config": {}}


def in_first_layer(targets):
    job = job_for(".", **{"pet_config.target_modules": targets})
    return [name.removeprefix("layers.0.") for name in job.meta_model.adaptation.targets if "layers.1" not in name]


def meta_job(recipe, overrides):
    job = prepare_job(load_recipe(recipe, overrides), None, reads_inputs=False)
    job.problems.raise_any()
    return job


def trained_names(job):
    return {name for weight in job.meta_model.trainable_params() for name in stored_specs(weight)}


@pytest.mark.parametrize(
    ("family", "targets", "expected"),
    [
        ("llama", ["q_proj", "up_proj"], ["attention.q", "mlp.up"]),
        ("llama", "q_proj, up_proj", ["attention.q", "mlp.up"]),
        ("llama", "v_proj", ["attention.v"]),
        ("llama", r".*\.0\.self_attn\.(k|o)_proj", ["attention.k", "attention.out"]),
        ("llama", ".*wq|.*wv|.*w1|.*tok_embeddings", ["embedding", "attention.q", "attention.v", "mlp.gate"]),
        ("qwen3", ".*linear_qkv|.*output_layer", ["attention.q", "attention.k", "attention.v", "head"]),
        ("bloom", ".*dense1|.*dense3", ["attention.q", "attention.v"]),
        ("bloom", ["query_key_value"], ["attention.q", "attention.k", "attention.v"]),
        ("mixtral", ["w3", "gate"], ["mlp.experts.up", "mlp.router"]),
    ],
)
def test_targets_go_by_pefts_names_and_by_mindformers(family, targets, expected):
    torch_model(family, "model")
    assert in_first_layer(targets) == expected


@pytest.mark.parametrize("family", ["llama", "glm4", "gpt2", "deepseek_v3"])
def test_the_counts_are_pefts(family):
    model = torch_model(family, "model")
    expected = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    network = job_for(".", **{"pet_config.pet_type": "lora"}).meta_model
    trainable, total = expected.get_nb_trainable_parameters()
    router_biases = 12 * (family == "deepseek_v3")
    assert (trainable_count(network), parameter_count(network)) == (trainable, total + router_biases)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"pet_config.target_modules": ["q_proj", "v_prj"]},
            "'v_prj' matches no .*mean 'v_proj'.*has embed_tokens, q_",
        ),
        ({"pet_config.target_modules": ".*wq|.*wx"}, r"'\.\*wx' matches no linear layer"),
        ({"pet_config.target_modules": "*wq"}, "target_modules: .* not a regular expression"),
        ({"pet_config.target_modules": ["experts.2.up_proj"]}, "experts are adapted together"),
        ({"pet_config.exclude_modules": ["fc9"]}, "exclude_modules: 'fc9' matches no"),
        ({"pet_config.exclude_modules": ".*"}, "all that it matches is excluded"),
        ({"pet_config.modules_to_save": ["head"]}, "no module 'head'.*lm_head"),
        ({"pet_config.modules_to_save": ["lm_head"], "freeze": "lm_head"}, "lm_head.weight must train .* frozen"),
        ({"pet_config.pet_type": "prefixtuning"}, "pet_config.pet_type: should be 'lora'"),
        ({"pet_config.lora_dropout": 1}, "pet_config.lora_dropout"),
        ({"pet_config.adapter_dir": "model"}, "has no adapter_config.json"),
        ({"freeze": ["embedding"]}, "'embedding' is found in no weight's name.*embed_tokens"),
        ({"freeze": ["layers.[0-"]}, "freeze.0: .* not a regular expression"),
        ({"freeze": ["gate_proj"]}, "gate_proj.weight but not .*up_proj.weight, and the two are held as one"),
        ({"freeze": "."}, "every weight is frozen"),
    ],
)
def test_a_mistake_is_refused_with_the_names_that_there_are(overrides, message):
    torch_model("qwen3_moe", "model")
    with pytest.raises(InputError, match=message):
        job_for(".", **overrides)


@pytest.mark.parametrize(
    "recipe", [name for name in shipped_recipes() if name.endswith("/tiny") and "base" not in name]
)
def test_every_familys_twin_can_be_adapted_in_a_pipeline(recipe):
    keys = {"pet_config.lora_dropout": 0.1, "parallel_config.pipeline_stage": 2, "parallel_config.micro_batch_num": 2}
    network = meta_job(recipe, keys).meta_model
    assert all(any(weight.spec.is_added for weight in layer.trainable_params()) for layer in network.sections()[1])


def test_the_section_may_stand_where_mindformers_has_it():
    values = small_recipe(".", random_samples([4])).model_dump(by_alias=True)
    values["model"]["model_config"]["pet_config"] = {"pet_type": "lora", "lora_rank": 4, "compute_dtype": "float16"}
    assert parse_recipe(values).pet_config.lora_rank == 4
    with pytest.raises(InputError, match="two places"):
        parse_recipe(values | {"pet_config": {"lora_rank": 2}})
    assert load_recipe("qwen3/lora_8b", {"model.model_config.pet_config.lora_rank": 2}).pet_config.lora_rank == 2


def test_freezing_takes_a_part_of_a_joined_matrix_and_a_routers_balancing():
    torch_model("deepseek_v3", "model")
    job = job_for(".", freeze=[r"mlp\.gate\."], **{"model.model_config.moe_router_bias_update_rate": 0.1})
    assert job.meta_model.backbone.layers[1].mlp.router.state_figures == ()
    torch_model("llama", "model")
    job = job_for(".", freeze=["k_proj", "lm_head", r"layers\.0\."])
    frozen = specs_of(job.meta_model).keys() - trained_names(job)
    later = {name for name in frozen if not name.startswith("layers.0.")}
    assert later == {"embedding.weight", "layers.1.attention.k", "layers.1.attention.k_bias"}


def test_lora_leaves_what_is_frozen_alone():
    torch_model("qwen3", "model")
    job = job_for(".", freeze=[r"layers\.0\."], **{"pet_config.target_modules": ["o_proj"]})
    assert trained_names(job) == {"layers.1.attention.out.lora_a", "layers.1.attention.out.lora_b"}


def test_a_tied_table_that_trains_whole_is_not_adapted_under_its_other_name():
    torch_model("llama", "model", num_hidden_layers=1)
    job = job_for(".", pet_config={"target_modules": "lm_head,o_proj", "modules_to_save": "embed_tokens"})
    assert job.meta_model.adaptation.targets == ("layers.0.attention.out",)


def test_a_frozen_weight_is_held_once_in_the_compute_dtype_and_costs_fewer_flops():
    hidden, width, vocabulary, layers, length = 4096, 12288, 151936, 4, 4096
    of_a_layer, scores = hidden * (2 * hidden + 2 * 1024 + 3 * width), 12 * hidden * length
    keys = ONE_CARD | {"model.model_config.num_hidden_layers": layers}
    job = meta_job("qwen3/finetune_8b", keys | {"freeze": ["embed_tokens", "lm_head", r"layers\.[0-2]\."]})
    assert job.meta_model.backbone.embedding.weight.dtype == ms.bfloat16
    frozen = 2 * vocabulary * hidden + 3 * of_a_layer
    assert estimate_memory(job)[0].state_mib == pytest.approx((2 * frozen + 14 * of_a_layer) / MIB, abs=2)
    # Three layers have no backward pass, and the head has no gradient of its own.
    expected = 3 * (2 * of_a_layer + scores / 3) + 6 * of_a_layer + scores + 4 * vocabulary * hidden
    assert training_flops(job.meta_model).per_token == pytest.approx(expected)


@pytest.mark.parametrize("keys", [{}, {"pet_config.lora_rank": 2}, {"freeze": "embed_tokens|lm_head"}])
def test_new_tokens_grow_the_tables_and_start_as_the_mean_row(keys):
    model = torch_model("qwen3", "model")
    handler = {"type": "AlpacaInstructDataHandler", "template": "chat", "tokenizer": {"type": "ByteTokenizer"}}
    records, tokens = [{"instruction": "<go>", "output": "a<stop>"}], {"new_tokens": ["<go>", "<stop>"]}
    job = ready_job(small_recipe(".", records, keys | tokens, [handler]))
    assert {VOCAB, VOCAB + 1} < set(job.datasets["train_dataset"].batch([0], [0]).input_ids.ravel())
    for place, table in (("embedding", model.model.embed_tokens.weight), ("head", model.lm_head.weight)):
        values = job.weights.read(f"{place}.weight", whole((VOCAB + 2, 32)))
        np.testing.assert_array_equal(values[:VOCAB], table.detach())
        new = job.weights.read(f"{place}.new_rows", whole((2, 32))) if keys else values[VOCAB:]
        np.testing.assert_allclose(new, table.detach().mean(0).expand(2, -1), atol=1e-7)
        assert f"{place}.{'new_rows' if keys else 'weight'}" in trained_names(job)
        assert values[VOCAB:].any() != bool(keys)


def test_lora_is_a_remedy_that_fits_as_promised(capsys):
    def report(command, *words):
        main([command, "--json", "--config=qwen3/finetune_8b", "--pretrained_model_dir=", *words])
        return json.loads(capsys.readouterr().out)

    one_card = ["--use_parallel=False", "--model.model_config.num_hidden_layers=16", "--chip=Ascend910B4"]
    before = report("check", *one_card)
    remedy = before["would_fit"][-1]
    after = report("check", *one_card, *shlex.split(before["errors"][-1].rpartition("or with ")[2].partition("(")[0]))
    assert before["fits"] is False and before["trainable_parameters"] == before["parameters"]
    assert after["fits"] and after["devices"] == 1 and after["estimated_memory"][0]["total_mib"] == remedy["total_mib"]
    assert after["trainable_parameters"] == after["parameters"] - before["parameters"] > 0
    assert "With --pet_config.pet_type lora, it would fit on 1." in report("plan", *one_card)["errors"][0]
