"""Whole runs on preference pairs: the reference's cache and checkpoints, the script, and the reward model's export."""

import json
import logging
import math
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from chat_helpers import SIMPLE, assistant, chat_tokenizer, user
from helpers import ROOT, metrics, ready_job, save_recipe, small_recipe, stored_tensors, torch_model, write_records

import mindtrain
from mindtrain.cli import main
from mindtrain.config.files import SHIPPED
from mindtrain.errors import InputError
from mindtrain.machine import cache_folder
from mindtrain.rehearsal.card.host import Cards
from mindtrain.rehearsal.verify import TOLERANCE
from mindtrain.rehearsal.verify.training import verify_training
from mindtrain.training.reference_pass import ReferencePass

PAIRS = [{"chosen_input_ids": [5, 6 + n, 7, 8], "rejected_input_ids": [5, 6 + n, 9]} for n in range(6)]
DPO = {
    "task.type": "dpo",
    "task.beta": 0.5,
    "runner_config.batch_size": 2,
    "callbacks": [{"type": "CheckpointMonitor", "save_checkpoint_steps": 1, "keep_checkpoint_max": 5}],
}


def answer_log_prob(model, ids, start):
    log_probs = model(torch.tensor([ids])).logits[0, :-1].log_softmax(1)
    return log_probs[torch.arange(start - 1, len(ids) - 1), ids[start:]].sum().item()


def dpo_loss(model, reference):
    ratios = [
        [answer_log_prob(model, ids, 2) - answer_log_prob(reference, ids, 2) for ids in pair.values()] for pair in PAIRS
    ]
    return np.mean([math.log1p(math.exp(-0.5 * (chosen - rejected))) for chosen, rejected in ratios])


def test_the_reference_is_computed_once_for_its_weights_and_a_resumed_run_needs_only_its_checkpoint(monkeypatch):
    passes, run_pass = [], ReferencePass.run
    monkeypatch.setattr(ReferencePass, "run", lambda *arguments: passes.append(1) or run_pass(*arguments))
    model = torch_model("llama", "model", num_hidden_layers=1)
    recipe = small_recipe(".", PAIRS, DPO)
    whole = metrics(mindtrain.train(recipe, {"output_dir": "whole"}))
    assert whole[0]["loss"] == pytest.approx(math.log(2), abs=1e-6) and len(passes) == 1

    # The same weights under another name are the same reference, and other weights under the same name are not.
    shutil.copytree("model", "reference")
    evaluation = {"run_mode": "eval", "eval_dataset": recipe.train_dataset.model_dump(), "output_dir": "evaluated"}
    mindtrain.train(recipe, evaluation | {"task.reference_model": "reference"})
    assert len(passes) == 1
    other = torch_model("llama", "reference", num_hidden_layers=1, initializer_range=0.2)
    output = mindtrain.train(recipe, evaluation | {"task.reference_model": "reference"})
    assert json.loads((output / "eval.json").read_text())["eval_loss"] == pytest.approx(dpo_loss(model, other), 1e-4)
    assert len(passes) == 2

    # load_checkpoint now names trained weights, the cache is empty, and the starting weights have changed.
    shutil.rmtree(cache_folder() / "rows")
    shutil.copyfile("reference/model.safetensors", "model/model.safetensors")
    first, *_, last = sorted(Path("whole/checkpoint").glob("CKP-*"))
    resuming = {"resume_training": True, "load_checkpoint": str(first), "output_dir": "resumed"}
    resumed = metrics(mindtrain.train(recipe, resuming))
    assert [line["loss"] for line in resumed] == [line["loss"] for line in whole[1:]] and len(passes) == 2
    theirs, ours = stored_tensors(last), stored_tensors(Path("resumed/checkpoint") / last.name)
    assert theirs.keys() == ours.keys() and all((ours[name] == theirs[name]).all() for name in theirs)

    evaluation["eval_dataset"]["data_loader"]["data_files"] = write_records("new.jsonl", PAIRS[:2])
    with pytest.raises(InputError, match="task.reference_model: this data has pairs .* no longer at '.*model'"):
        mindtrain.train(recipe, evaluation | {"load_checkpoint": "whole"})


def test_a_short_run_passes_only_its_own_pairs_through_the_reference_and_can_be_made_longer(monkeypatch):
    sizes, run_pass = [], ReferencePass.run
    monkeypatch.setattr(ReferencePass, "run", lambda *given: sizes.append(len(given[-1])) or run_pass(*given))
    model = torch_model("llama", "model", num_hidden_layers=1)
    recipe = small_recipe(".", PAIRS, DPO | {"train_dataset.validation_split": 1, "runner_config.max_steps": 1})
    mindtrain.train(recipe)
    output = mindtrain.train(recipe, {"runner_config.max_steps": 2, "resume_training": True})
    assert sizes == [3, 2], "a step's two pairs and the held-out one, and then the next step's"

    tensors = stored_tensors(output / "checkpoint/CKP-00000002")
    (saved,) = (values for name, values in tensors.items() if name.startswith("reference/"))
    expected = np.array([[answer_log_prob(model, ids, 2) for ids in pair.values()] for pair in PAIRS])
    is_known = ~np.isnan(saved[:, 0])
    assert is_known.sum() == 5 and saved[is_known] == pytest.approx(expected[is_known], rel=1e-4)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"task.reference_model": "./absent/model"}, "task.reference_model: .*absent"),
        ({"task.reference_model": "wider"}, "task.reference_model: wider does not fit"),
        ({"run_mode": "eval", "load_checkpoint": "model"}, "task.reference_model: model does not say what it was"),
        ({"task.loss_type": "ipo", "task.label_smoothing": 0.1}, "task.label_smoothing: only the sigmoid loss"),
        ({"task.label_smoothing": 0.5}, "task.label_smoothing: .*less than 0.5"),
        ({"task.beta": 0}, "task.beta: "),
        ({"task.type": "orpo", "task.reference_model": "model"}, "task.reference_model: unknown key"),
    ],
)
def test_a_wrong_task_or_reference_is_refused_before_anything_is_compiled(changes, message):
    torch_model("llama", "model", num_hidden_layers=1)
    torch_model("llama", "wider", num_hidden_layers=1, intermediate_size=64)
    evaluated = {"eval_dataset": small_recipe(".", PAIRS).train_dataset.model_dump()}
    with pytest.raises(InputError, match=message):
        ready_job(small_recipe(".", PAIRS, DPO | evaluated | changes))


def test_the_script_goes_from_instruction_tuning_to_dpo_to_an_export(capfd):
    runpy.run_path(str(ROOT / "scripts" / "tune_and_align.py"))["main"](["out", "--tiny"])
    before, steps = json.loads(Path("out/before/eval.json").read_text()), metrics("out/aligned")
    assert before["eval_loss"] == pytest.approx(math.log(2), abs=1e-6) == steps[0]["loss"]
    assert steps[-1]["eval_accuracy"] > 0.8 and steps[-1]["eval_loss"] < before["eval_loss"]
    assert "On 48 held-out pairs" in capfd.readouterr().out

    model = transformers.AutoModelForCausalLM.from_pretrained("out/exported", dtype=torch.float32)
    tokenizer, chosen = transformers.AutoTokenizer.from_pretrained("out/exported"), []
    for pair in map(json.loads, (SHIPPED / "data" / "preferences" / "eval.jsonl").read_text().splitlines()):
        asked = tokenizer.apply_chat_template([user(pair["prompt"])], add_generation_prompt=True, return_dict=False)
        ids = tokenizer.apply_chat_template([user(pair["prompt"]), assistant(pair["chosen"])], return_dict=False)
        chosen.append(answer_log_prob(model, ids, len(asked)))
    assert steps[-1]["eval_chosen_log_prob"] == pytest.approx(np.mean(chosen), rel=2e-3)  # The export is bfloat16.

    assert main(["report", "out/aligned"]) == 0
    page = next(Path("out/aligned").glob("*.html")).read_text()
    assert all(title in page for title in ("Preferences", "Reward margin, in evaluation", "Last evaluation accuracy"))


def test_a_reward_model_is_scored_by_transformers_as_here_even_if_its_pad_token_ended_each_turn(caplog):
    tokenizer = chat_tokenizer(SIMPLE)
    tokenizer.pad_token = "<|close|>"
    tokenizer.save_pretrained("model")
    torch_model("llama", "model", num_hidden_layers=1, vocab_size=264, pad_token_id=tokenizer.pad_token_id)
    pairs = [{"prompt": f"Say {n}.", "chosen": f"Gladly: {n}.", "rejected": "No" + "o" * n} for n in range(4)]
    recipe = small_recipe(".", pairs, {"task.type": "reward", "model.model_config.seq_length": 48})
    with caplog.at_level(logging.INFO):
        output = mindtrain.train(recipe, {"runner_config.batch_size": 2, "callbacks": [{"type": "CheckpointMonitor"}]})
    assert "The saved tokenizer pads with" in caplog.text
    scoring = ["--run_mode", "predict", "--load_checkpoint", str(output), "--predict_data", "data.jsonl"]
    assert main(["run", "--config", save_recipe(recipe), *scoring]) == 0
    ours = [json.loads(line)["score"] for line in (output / "predictions.jsonl").read_text().splitlines()]

    assert main(["export", str(output), "exported", "--dtype", "float32"]) == 0
    model = transformers.AutoModelForSequenceClassification.from_pretrained("exported")
    chats = [[user(pair["prompt"]), assistant(pair[side])] for pair in pairs for side in ("chosen", "rejected")]
    exported = transformers.AutoTokenizer.from_pretrained("exported")
    batch = exported.apply_chat_template(chats, padding=True, return_tensors="pt", return_dict=True)
    theirs = model(batch["input_ids"], batch["attention_mask"]).logits[:, 0].detach()
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.slow
def test_dpo_and_the_references_pass_on_a_virtual_card_agree_with_the_cpu(tmp_path):
    """benchmarks/preference_layouts.py has the split layouts."""
    job = ready_job("qwen3/dpo_tiny", {"use_parallel": False, "model.model_config.num_hidden_layers": 1})
    differences = verify_training(job, Cards(), tmp_path / "logs")
    assert differences[0].quantity == "the reference model's pass"
    assert max(difference.error for difference in differences) < TOLERANCE
