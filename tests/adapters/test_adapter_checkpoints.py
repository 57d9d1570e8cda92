"""Checkpoints of LoRA: what they hold, resuming them, their base's identity, and predicting from them."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from helpers import VOCAB, metrics, ready_job, small_recipe, stored_tensors, torch_model
from mindspore import Tensor
from peft_helpers import IDS, assert_same_logits, load_model
from weight_helpers import job_for, save_at_mp

import mindtrain
from mindtrain.checkpoint import identity
from mindtrain.checkpoint.sources import specs_of
from mindtrain.cli import main
from mindtrain.config.recipe import with_overrides
from mindtrain.data.tokenizers.classes import ByteTokenizer
from mindtrain.errors import InputError
from mindtrain.export.exporting import export
from mindtrain.kernels.dropout import KeyedDropout, token_keys
from mindtrain.parallel.slices import whole
from mindtrain.training.same_run import check_resume

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RECORDS = [{"instruction": f"{number}", "output": "<yes>" * 5} for number in range(8)]
KEYS = {
    "pet_config": {"lora_rank": 2, "lora_dropout": 0.2, "target_modules": ["v_proj", "up_proj"]},
    "new_tokens": ["<yes>"],
    "lr_schedule.learning_rate": 0.02,
    "runner_config.batch_size": 2,
    "callbacks": [{"type": "CheckpointMonitor", "prefix": "lora", "save_checkpoint_steps": 2}],
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Four steps on a tied model, with dropout and a new token. Returns the recipe."""
    folder = tmp_path_factory.mktemp("lora")
    torch_model("llama", folder / "model", num_hidden_layers=1)
    ByteTokenizer().load().save_pretrained(folder / "model")
    recipe = small_recipe(folder, RECORDS, KEYS, [{"type": "AlpacaInstructDataHandler", "template": "chat"}])
    mindtrain.train(recipe)
    return recipe


def saved(recipe, step):
    return next((recipe.output_path / "checkpoint").glob(f"*{step:08}"))


def resuming(recipe, **overrides):
    start = {"resume_training": True, "load_checkpoint": str(saved(recipe, 2)), "output_dir": "resumed"}
    return with_overrides(recipe, start | overrides)


def changed_base(recipe):
    """Return a copy of the base in which one value is another."""
    path = Path(shutil.copytree(recipe.pretrained_model_dir, "other")) / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    tensors["model.embed_tokens.weight"][130, 16] += 1e-3
    safetensors.torch.save_file(tensors, path)
    return "other"


def test_a_checkpoint_holds_only_what_trains(run):
    factors = [f"layers.0.{matrix}.lora_{factor}" for matrix in ("attention.v", "mlp.up") for factor in "ab"]
    names = {kind + name for kind in ("", "adam_m/", "adam_v/") for name in (*factors, "embedding.new_rows")}
    assert stored_tensors(saved(run, 4)).keys() == names
    sizes = json.loads((run.output_path / "model_sizes.json").read_text())
    assert sizes["trainable_parameters"] == 2 * (32 + 32) + 2 * (32 + 48) + 32
    assert main(["report", str(run.output_path)]) == 0
    assert ">320<" in (run.output_path / "report.html").read_text()


def test_a_run_resumes_exactly_on_a_base_that_has_moved(run):
    output = mindtrain.train(
        resuming(run, pretrained_model_dir=str(shutil.copytree(run.pretrained_model_dir, "moved")))
    )
    assert [line["loss"] for line in metrics(output)] == [line["loss"] for line in metrics(run.output_path)[2:]]
    resumed, unbroken = stored_tensors(next((output / "checkpoint").glob("*4"))), stored_tensors(saved(run, 4))
    assert all(np.array_equal(resumed[name], unbroken[name]) for name in unbroken)


def test_another_base_is_refused_before_compiling(run):
    other = changed_base(run)
    with pytest.raises(InputError, match="pretrained_model_dir: the adapter in .* and those of .*other differ"):
        ready_job(resuming(run, pretrained_model_dir=other))
    in_place = with_overrides(run, {"resume_training": True, "pretrained_model_dir": other, "accept_changes": "model"})
    with pytest.raises(InputError, match="those of .*other differ"):
        check_resume(ready_job(in_place))
    with pytest.raises(InputError, match="--base: the adapter in .* differ"):
        export(run.output_path, Path("merged"), base=other)


def test_a_change_that_the_fingerprint_misses_is_caught_by_the_total(run, monkeypatch):
    monkeypatch.setattr("mindtrain.checkpoint.adapted.fingerprint", lambda *_: recorded)
    monkeypatch.setattr("mindtrain.training.same_run.fingerprint", lambda *_: recorded)
    recorded, other = (
        json.loads((saved(run, 2) / "manifest.json").read_text())["base"]["fingerprint"],
        changed_base(run),
    )
    with pytest.raises(InputError, match="those of .*other differ"):
        export(run.output_path, Path("merged"), base=other)
    assert not Path("merged/config.json").exists()
    with pytest.raises(InputError, match="those of .*other differ"):
        mindtrain.train(resuming(run, pretrained_model_dir=other))


def test_a_fingerprint_of_a_large_tensor_sees_its_first_and_last_rows():
    assert identity._samples((151936, 4096)) == [((0, 128), (0, 128)), ((151808, 151936), (3968, 4096))]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pet_config.lora_alpha": 3}, "lora_alpha: it was 16.0, and is now 3.0"),
        ({"pet_config.target_modules": ["v_proj"]}, "target_modules: it no longer covers layers.0.mlp.up"),
        ({"pet_config.lora_dropout": 0}, "lora_dropout: it was 0.2, and is now 0"),
        ({"pet_config": None}, "pet_config: the checkpoint was trained with it"),
    ],
)
def test_another_adapter_does_not_resume(run, change, message):
    with pytest.raises(InputError, match=message):
        check_resume(ready_job(with_overrides(run, {"resume_training": True} | change)))


def test_the_checkpoint_both_exports_and_peft_give_one_answer(run):
    assert main(["export", str(run.output_path), "merged"]) == 0
    assert main(["export", str(run.output_path), "adapter", "--adapter"]) == 0
    merged, tokenizer = load_model("merged"), transformers.AutoTokenizer.from_pretrained("merged")
    assert tokenizer("<yes>")["input_ids"] == [VOCAB]
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained("adapter"), merged, IDS + 1)

    asked = {"run_mode": "predict", "output_dir": "asked", "predict_data": "3", "model.model_config.max_new_tokens": 3}
    from_checkpoint = with_overrides(run, asked | {"load_checkpoint": run.output_dir})
    from_folder = with_overrides(run, asked | {"pet_config": {"adapter_dir": "adapter"}, "new_tokens": []})
    jobs = ready_job(from_checkpoint), ready_job(from_folder)
    for name, spec in specs_of(jobs[0].meta_model).items():
        np.testing.assert_array_equal(*(job.weights.read(name, whole(spec.shape)) for job in jobs), name)
    without_keys = with_overrides(from_checkpoint, {"pet_config": None})
    up = ready_job(without_keys).weights.read("layers.0.mlp.gate_up", ((0, 32), (1, 2), (8, 24)))
    np.testing.assert_allclose(up[:, 0].T, merged.model.layers[0].mlp.up_proj.weight.detach()[8:24], atol=1e-6)

    answer = json.loads((mindtrain.train(from_folder) / "predictions.jsonl").read_text())
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "3"}], add_generation_prompt=True)
    expected, of_base = (
        model.generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False)[0, len(prompt) :].tolist()
        for model in (merged, load_model(run.pretrained_model_dir))
    )
    assert answer["token_ids"] == expected != of_base


@pytest.mark.slow
def test_dropout_keeps_its_share_and_depends_on_neither_the_split_nor_the_order():
    keys = token_keys(Tensor(np.int32([[7], [0], [8]])), 512)
    ones = Tensor(np.ones((3 * 512, 44), np.float32))
    factors = KeyedDropout(0.25, 1, range(44), ones.dtype)(ones, keys).asnumpy()
    first, unseeded, second = factors.reshape(3, 512, 44)
    assert (unseeded == 1).all() and set(np.unique(first)) == {0, np.float32(4 / 3)}
    assert first.mean() == pytest.approx(1, abs=0.02) and np.abs(first.mean(0) - 1).max() < 0.12
    for a, b in ((first, second), (first[1:], first[:-1]), (first[:, 8:], first[:, :-8])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.03
    backwards = Tensor(keys.asnumpy().astype(np.float32).astype(np.int32)[::-1].copy())
    part = KeyedDropout(0.25, 1, range(22, 44), ones.dtype)(ones[:, 22:], backwards).asnumpy()
    np.testing.assert_array_equal(part[::-1], factors[:, 22:])


def test_new_rows_of_a_frozen_table_are_exported_inside_it():
    model = torch_model("qwen3", "model")
    ByteTokenizer().load().save_pretrained("model")
    job = job_for(".", freeze="embed_tokens", new_tokens="<yes>")
    export(save_at_mp(job, Path("saved"), 2), Path("merged"))
    table = model.model.embed_tokens.weight
    assert torch.allclose(load_model("merged").model.embed_tokens.weight, torch.cat([table, table.mean(0, True)]))
