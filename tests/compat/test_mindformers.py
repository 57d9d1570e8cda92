"""MindFormers both ways: its classes in our runs, and our models in its Trainer."""

import shutil
import subprocess
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
import torch
import transformers
import yaml
from helpers import ROOT, metrics, random_samples, ready_job, small_recipe, torch_model

import mindtrain
from mindtrain import registry
from mindtrain.compat.importing import mindformers_module
from mindtrain.config.schema import Component
from mindtrain.data.mindrecord_writing import write_mindrecords
from mindtrain.parallel.device import start_device
from mindtrain.rehearsal.card.toolkit import compiler_environment


def test_a_run_uses_a_schedule_that_only_mindformers_has(tmp_path):
    keys = {"learning_rate": "4e-3", "lr_end": 1e-3, "warmup_steps": 2, "decay_start_ratio": 0.5}
    recipe = small_recipe(tmp_path, random_samples([6] * 6), {"lr_schedule": {"type": "WarmUpStableDecayLR", **keys}})
    output = mindtrain.train(recipe, {"output_dir": "run"})
    assert [step["lr"] for step in metrics(output)] == pytest.approx([0, 2e-3, 4e-3, 4e-3, 3e-3, 2e-3])
    assert not Path("output").exists()


def test_a_long_mindformers_schedule_and_its_mistakes():
    def rates(**keys):
        return registry.build("schedule", Component(**keys), "lr_schedule", run_steps=200_000)(steps)

    steps = np.arange(200_000)
    expected = 0.25 + 0.75 * (1 + np.cos(np.pi * (steps % 30_000) / 30_000)) / 2
    restarts = {"type": "cosine_annealing_warm_restarts", "base_lr": 1, "t_0": 30_000}
    np.testing.assert_allclose(rates(**restarts, eta_min=0.25), expected, rtol=1e-5)
    with pytest.raises(mindtrain.InputError, match="lr_schedule.eta_mim: unknown key. Did you mean 'eta_min'"):
        rates(**restarts, eta_mim=0.25)
    with pytest.raises(mindtrain.InputError, match="gives the rate nan at step 1"):
        rates(type="WarmUpStableDecayLR", learning_rate=1, warmup_steps=0, decay_start_steps=9)


_THEIR_SCHEDULE = """
from mindformers.tools.register import MindFormerRegister

@MindFormerRegister.register("lr")
class Steady:
    def __call__(self, step):
        return step * 0 + {}
"""


def test_a_mindformers_schedule_follows_its_folder_and_no_other_needs_that_folder(request):
    def rate(**keys):
        return registry.build("schedule", Component(**keys), "lr_schedule", run_steps=4)(np.array([3]))[0]

    request.addfinalizer(registry.forget_user_code)
    mindformers_module("tools.register")
    (file := Path("plugin/steady.py")).parent.mkdir()
    file.write_text(_THEIR_SCHEDULE.format(1) + "1 / 0")
    with pytest.raises(mindtrain.InputError, match="ZeroDivisionError"):
        registry.import_user_code("plugin")
    with pytest.raises(mindtrain.InputError, match="unknown schedule type 'Steady'"):
        rate(type="Steady")
    for value in (2, 3):
        file.write_text(_THEIR_SCHEDULE.format(value))
        registry.import_user_code("plugin")
        assert rate(type="Steady") == value
    shutil.rmtree("plugin")
    assert rate(type="WarmUpStableDecayLR", learning_rate=0.5, warmup_steps=1, decay_start_steps=4) == 0.5


def test_a_tokenizer_that_only_mindformers_has(tmp_path, monkeypatch):
    # Their LlamaTokenizer stands in under a name that we lack, as a file in register_path would register it.
    classes = mindformers_module("tools.register").MindFormerRegister.registry["tokenizer"]
    monkeypatch.setitem(classes, "TheirTokenizer", classes["LlamaTokenizer"])
    tokenizer = {"type": "TheirTokenizer", "vocab_file": str(ROOT / "configs/data/vocab.model")}
    handler = {"type": "AlpacaInstructDataHandler", "tokenizer": tokenizer}
    sizes = {"model.model_config.seq_length": 400, "model.model_config.vocab_size": 640}
    job = ready_job(small_recipe(tmp_path, [{"instruction": "Add.", "output": "The sum"}], sizes, [handler]))
    assert "ASSISTANT: The sum</s>]]" in job.datasets["train_dataset"].show(0)
    # Every checkpoint saves it in this way.
    (theirs := job.datasets["train_dataset"].loader.tokenizer()).save_pretrained(tmp_path / "saved")
    assert transformers.AutoTokenizer.from_pretrained("saved")("The sum").input_ids == theirs("The sum")["input_ids"]


@pytest.fixture
def registered_model(tmp_path, monkeypatch):
    # Registering gives MindFormers its own log back, which would print and make folders in later tests.
    logs = mindformers_module("tools.logger")
    for name in {"get_logger", "own_get_logger"} & set(vars(logs)):
        monkeypatch.setitem(vars(logs), name, vars(logs)[name])
    recipe = small_recipe(tmp_path, random_samples([4]))
    start_device(recipe, ready_job(recipe).layout)
    build = mindformers_module("models").build_network
    assert mindtrain.register_with_mindformers()["MindtrainQwen3MoeConfig"] == "MindtrainQwen3MoeForCausalLM"

    def for_columns(columns):
        settings = {"type": "MindtrainQwen3MoeConfig", "pretrained_model_dir": "moe", "seq_length": 8}
        model = {"arch": {"type": "MindtrainQwen3MoeForCausalLM"}, "model_config": settings}
        added = {"batch_size": 2, "dataset_config": {"input_columns": columns}}
        return build(mindformers_module("tools").MindFormerConfig(**model), added)

    return for_columns


def test_a_registered_model_has_transformers_loss_under_both_conventions(registered_model):
    reference = torch_model("qwen3_moe", "moe")
    rows = torch.tensor(np.random.default_rng(0).integers(0, 260, (2, 9)))
    loss = registered_model(["input_ids"])(ms.Tensor(rows.numpy()))
    assert float(loss) == pytest.approx(reference(rows, labels=rows).loss.item(), rel=1e-5)

    mask, positions = torch.tensor([[0, 1, 1, 1, 0, 0, 1, 1], [1] * 8]), np.tile([0, 1, 2, 0, 1, 2, 3, 4], (2, 1))
    logits = torch.cat([reference(rows[:, :3]).logits, reference(rows[:, 3:8]).logits], 1)
    expected = torch.nn.functional.cross_entropy(logits[mask == 1], rows[:, 1:][mask == 1])
    columns = {"input_ids": rows[:, :-1], "labels": rows[:, 1:], "loss_mask": mask, "position_ids": positions}
    loss = registered_model(list(columns))(*(ms.Tensor(np.array(column), ms.int32) for column in columns.values()))
    assert float(loss) == pytest.approx(expected.item(), rel=1e-5)


def test_what_mindformers_saves_of_a_registered_model_loads_here(registered_model, tmp_path):
    reference = torch_model("qwen3_moe", "moe")
    ms.save_checkpoint(registered_model(["input_ids"]), "theirs.ckpt")
    overrides = {"model.model_config": {}, "pretrained_model_dir": "moe", "load_checkpoint": "theirs.ckpt"}
    job = ready_job(small_recipe(tmp_path, random_samples([4]), overrides | {"model.model_config.seq_length": 8}))
    assert job.weights.description == "theirs.ckpt"
    expected = reference.model.layers[2].self_attn.o_proj.weight[3:9].detach().numpy()
    name = next(name for name in job.meta_model.parameters_dict() if name.startswith("layers.2.attention.o"))
    assert (job.weights.read(name, ((3, 9), (0, 64))) == expected).all()


@pytest.mark.skipif(not shutil.which("c++"), reason="the stand-in toolkit needs a C++ compiler")
def test_mindformers_trainer_takes_steps_with_our_model_on_four_npus():
    page = (ROOT / "docs/mindformers.md").read_text()
    recipe = yaml.safe_load(page.split("```yaml\n")[-1].split("```")[0])
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe))
    Path("corpus").mkdir()
    rows = ({"input_ids": np.arange(65, dtype=np.int32)} for _ in range(4))
    write_mindrecords(Path("corpus"), "rows", {"input_ids": {"type": "int32", "shape": [-1]}}, rows)
    dry_run = {"MS_SIMULATION_LEVEL": "1", "RANK_SIZE": "4", "RANK_ID": "0"}
    finished = subprocess.run(
        [sys.executable, ROOT / "tests/compat/mindformers_trainer.py", "recipe.yaml"],
        env=compiler_environment() | dry_run,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert finished.returncode == 0, finished.stdout[-2000:] + finished.stderr[-3000:]
    assert "step:[    2/    2]" in finished.stdout
    graph = Path("step_2.mindir").read_bytes()
    assert all(name in graph for name in (b"FlashAttentionScoreGrad", b"AllReduce", b"mindtrain.layers.1.mlp.down"))
