"""What a released version wrote must open in every later one."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from helpers import metrics, ready_job, small_recipe

from mindtrain.cli import main

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("stored", ["checkpoint_v1", "checkpoint_v2"])
def test_a_stored_checkpoint_exports_and_resumes_as_the_same_run_only(stored, capsys):
    assert main(["export", str(STORED / stored), "exported"]) == 0
    first_row = torch.tensor([json.loads((STORED / "rows.jsonl").read_text().splitlines()[0])["input_ids"]])
    expected = transformers.AutoModelForCausalLM.from_pretrained("exported")(first_row, labels=first_row).loss.item()

    resuming = ["--load_checkpoint", str(STORED / stored), "--resume_training", "True", "--epochs", "2"]
    changes = ["--model.model_config.rms_norm_eps=0.1", "--train_dataset.data_loader.shuffle=True", "--seed=1"]
    assert main(["run", "--config", str(STORED / "recipe.yaml"), *resuming, *changes]) == 2
    assert "'[rms_norm_eps, seed, train_dataset]'" in capsys.readouterr().err
    assert main(["run", "--config", str(STORED / "recipe.yaml"), *resuming]) == 0
    assert [step["step"] for step in metrics("output")] == [3, 4]
    assert metrics("output")[0]["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_version_1_corpus_gives_its_text_and_its_boundaries():
    loader = {"type": "MindDataset", "dataset_dir": str(STORED / "corpus_v1")}
    overrides = {"model.model_config.seq_length": 15, "model.model_config.vocab_size": 640}
    recipe = small_recipe(".", [], overrides | {"train_dataset": {"data_loader": loader, "eod_reset": True}})
    dataset = ready_job(recipe).datasets["train_dataset"]
    rows = [dataset.sample(row) for row in range(len(dataset))]
    text = dataset.loader.tokenizer().decode([token for row in rows for token in (row.input_ids[0], *row.targets)])
    assert len(rows) == 2 and (STORED / "corpus.txt").read_text().replace("\n\n", "<eod>").startswith(text)
    assert sum((row.positions[1:] == 0).sum() for row in rows) == text.count("<eod>") == 2
