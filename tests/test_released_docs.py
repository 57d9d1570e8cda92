"""What the first release's docs offer still works: a user's own classes, the names, the commands and the flags.

This file passes against that release too, so it uses no shared helper and no name that those docs do not lead to.
"""

import json
import pkgutil
import shlex
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers
import yaml
from safetensors.numpy import load_file, save_file

import mindtrain
from mindtrain.cli import main

PLUGINS = Path(__file__).parent / "released_plugins"
VOCABULARY, WIDTH, LENGTH, LAYERS = 23, 16, 8, 2
RATE, MOMENTUM, LIMIT, ENERGY_WEIGHT = 0.4, 0.5, 0.7, 0.1
RECIPE = {
    "register_path": str(PLUGINS),
    "output_dir": "toy_run",
    "load_checkpoint": "start.safetensors",
    "context": {"device_target": "CPU"},
    "trainer": {"type": "Announcer", "greeting": "hello"},
    "model": {
        "model_config": {
            "type": "toy",
            "vocab_size": VOCABULARY,
            "width": WIDTH,
            "num_layers": LAYERS,
            "heads": 2,
            "seq_length": LENGTH,
            "energy_weight": ENERGY_WEIGHT,
        }
    },
    "train_dataset": {"data_loader": {"type": "TimesTables", "tables": 4}},
    "runner_config": {"epochs": 1, "batch_size": 2},
    "runner_wrapper": {"type": "ClippedStep", "limit": LIMIT},
    "optimizer": {"type": "HeavyBall", "momentum": MOMENTUM},
    "lr_schedule": {"type": "Halving", "learning_rate": RATE, "every": 3},
    "callbacks": [{"type": "Diary"}, {"type": "CheckpointMonitor", "prefix": "toy"}],
}
TRAIN_AND_RESUME = """
import mindtrain

mindtrain.train("toy.yaml")
recipe = mindtrain.load_recipe("toy.yaml", {"runner_config.epochs": 2})
print(mindtrain.train(recipe, {"resume_training": True}))
"""


def python(folder, *words, exit_code=0):
    """Registered names last as long as their process, so the plugins are never imported in this one."""
    result = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True, timeout=600)
    assert result.returncode == exit_code, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def toy_in_pytorch():
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": LAYERS}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=2, initializer_range=0.2, **sizes)
    model = transformers.LlamaForCausalLM(config)
    for layer in model.model.layers:
        layer.mixer = torch.nn.Linear(WIDTH, WIDTH, bias=False)
        layer.register_forward_hook(lambda layer, _, hidden: hidden + torch.tanh(layer.mixer(hidden)))
    return model


def arrays(model):
    return {name: weight.detach().numpy().copy() for name, weight in model.named_parameters()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    (folder / "toy.yaml").write_text(yaml.safe_dump(RECIPE))
    save_file(arrays(toy_in_pytorch()), folder / "start.safetensors")
    return folder


@pytest.fixture(scope="module")
def output(folder):
    """The output folder of two steps, and of two more after resuming."""
    return folder / python(folder, "-c", TRAIN_AND_RESUME).splitlines()[-1]


@pytest.fixture(scope="module")
def expected():
    """The metrics of the same four steps in PyTorch, and the weights after them."""
    model, lines, unnormed = toy_in_pytorch(), [], []
    model.model.norm.register_forward_pre_hook(lambda _, inputs: unnormed.append(inputs[0]))
    optimizer = torch.optim.SGD(model.parameters(), RATE, MOMENTUM)
    for factors, rate in zip([(1, 2), (3, 4)] * 2, [RATE, RATE, RATE, RATE / 2]):
        ids = torch.outer(torch.tensor(factors), torch.arange(LENGTH)) % VOCABULARY
        lm_loss, energy = model(ids, labels=ids).loss, unnormed.pop().square().mean()
        loss = lm_loss + ENERGY_WEIGHT * energy
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), LIMIT)
        assert norm > LIMIT, "A step that is not clipped would not show whether the user's wrapper ran."
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        figures = {"loss": loss, "lm_loss": lm_loss, "energy": energy, "grad_norm": norm}
        lines.append({name: value.item() for name, value in figures.items()} | {"lr": rate})
    return lines, arrays(model)


def test_a_users_classes_train_and_resume_as_pytorch_does(output, expected):
    lines = json_lines(output / "metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    for line, wanted in zip(lines, expected[0]):
        assert {name: line[name] for name in wanted} == pytest.approx(wanted, rel=1e-4)


def test_a_users_trainer_and_callback_are_called_in_order(folder, output):
    assert json_lines(folder / "events.jsonl") == [
        *(["hello"], ["begin", 0, 0, "toy_run", 1], ["step", 1], ["step", 2], ["end", 2], ["close"], ["done", 2]),
        *(["hello"], ["begin", 2, 0, "toy_run", 2], ["step", 3], ["step", 4], ["end", 4], ["close"], ["done", 4]),
    ]


def test_a_users_weights_and_optimiser_state_keep_their_stored_names(output):
    members = ["first_norm.weight", "second_norm.weight", "feed.gate_up", "feed.down", "mixer.weight"]
    members += ["attend.q", "attend.k", "attend.v", "attend.out"]
    weights = {f"layers.{layer}.{member}" for layer in range(LAYERS) for member in members}
    weights |= {"embedding.weight", "norm.weight", "head.weight"}
    (manifest,) = output.glob("checkpoint/toy-*4/manifest.json")
    assert set(json.loads(manifest.read_text())["tensors"]) == weights | {f"velocity/{name}" for name in weights}


def test_a_users_model_is_exported_by_its_weight_table(folder, output, expected):
    python(folder, "-m", "mindtrain", "export", output, "exported", "--register_path", PLUGINS)
    exported = load_file(folder / "exported" / "model.safetensors")
    assert set(exported) == set(expected[1])
    for name, weight in expected[1].items():
        np.testing.assert_allclose(exported[name], weight, atol=1e-5, err_msg=name)
    settings = json.loads((folder / "exported" / "config.json").read_text())
    assert (settings["model_type"], settings["width"]) == ("toy", WIDTH)


CHECK_ON_ASCEND = ["-m", "mindtrain", "check", "--config", "toy.yaml", "--json", "--device_target", "Ascend"]


def test_the_estimate_counts_a_users_layer(folder):
    report = json.loads(python(folder, *CHECK_ON_ASCEND, "--model.model_config.spare_mib", "100"))
    assert report["parameters"] == sum(weight.size for weight in arrays(toy_in_pytorch()).values())
    assert report["estimated_memory"][0]["activations_mib"] == pytest.approx(100 * LAYERS, abs=2)


def test_a_users_config_refuses_a_layout(folder):
    split = ["--use_parallel", "True", "--parallel_config.model_parallel", "2"]
    report = json.loads(python(folder, *CHECK_ON_ASCEND, *split, exit_code=2))
    assert report["errors"] == ["A toy's energy cannot be split by model_parallel."]


@pytest.mark.parametrize(
    "name",
    [
        "load_recipe",
        "train",
        "register",
        "register_with_mindformers",
        "InputError",
        "MindtrainError",
        "models.base.Model",
        "models.base.ModelConfig",
        "models.PANGUALPHAConfig",
        "models.set_parse",
        "data.source.Loader",
        "training.trainer.Trainer",
        "training.step.MFTrainOneStepCell",
        "training.optimizers.Optimizer",
        "training.callbacks.Callback",
        "training.job.Job",
        "training.engine.Engine",
        "parallel.mesh.Mesh.per_rank",
    ],
)
def test_a_documented_name_is_where_it_was(name):
    assert callable(pkgutil.resolve_name(f"mindtrain.{name}"))


def test_pangus_original_arguments_make_a_config_for_a_recipe():
    from mindtrain.models import PANGUALPHAConfig, set_parse

    args = set_parse(Namespace(mode="2.6B", run_type="train", per_batch_size=0, optimizer_shard=1))
    assert (args.embedding_size, args.num_layers, args.num_heads) == (2560, 32, 32)
    config = PANGUALPHAConfig(embedding_size=args.embedding_size, num_layers=args.num_layers, num_heads=args.num_heads)
    recipe = mindtrain.load_recipe("pangu_alpha/tiny", {"model.model_config": config, "runner_config.epochs": 20})
    assert recipe.runner_config.epochs == 20


def test_a_wrong_recipe_raises_an_input_error_that_lists_its_problems():
    with pytest.raises(mindtrain.MindtrainError) as raised:
        mindtrain.load_recipe("llama/tiny", {"runner_config.epocs": 1})
    assert isinstance(raised.value, mindtrain.InputError)
    assert ["epocs" in problem for problem in raised.value.problems] == [True]


# Each command stops at the one thing that is absent, so every word beside that one has been understood.
ABSENT_KEY = "--absent_key 1"
REPORT_FLAGS = "--config qwen3_moe/tiny --devices 8 --chip Ascend910B1"
TOKENIZER = "--output prepared --seq_length 64 --tokenizer"
COMMANDS = [
    f"check {REPORT_FLAGS} --json {ABSENT_KEY}",
    f"check --config bloom/tiny --train_dataset_dir pairs --eval_dataset_dir pairs {ABSENT_KEY}",
    f"check --config quickstart --data_url data --train_url runs/first --resume_training False {ABSENT_KEY}",
    f"rehearse {REPORT_FLAGS} --json --stages 0 1 {ABSENT_KEY}",
    f"verify {REPORT_FLAGS} --json {ABSENT_KEY}",
    f"plan --config qwen3_moe/finetune_30b_a3b --devices 64 --top 3 --rehearse --json {ABSENT_KEY}",
    f"run --config pangu_alpha/tiny --device_target CPU --epochs 20 --mode 0 --device_id 0 {ABSENT_KEY}",
    f"run --config llama/tiny --batch_size 2 --gradient_accumulation_steps 2 --sink_mode True {ABSENT_KEY}",
    f"run --config llama/tiny --num_samples 8 --use_parallel False --strategy_load_checkpoint s.ckpt {ABSENT_KEY}",
    f"run --config quickstart --callbacks.1.prefix=run --optimizer.betas '[0.9, 0.95]' --options seed=1 {ABSENT_KEY}",
    f"run --config quickstart --profile True --profile_start_step 10 --profile_stop_step 12 {ABSENT_KEY}",
    "run --config llama/finetune_smollm2_135m --run_mode predict --load_checkpoint output --do_sample True "
    f"--predict_data 'Name three rivers.' 'What is 2 + 2?' {ABSENT_KEY}",
    "launch --config qwen3/finetune_8b --workers 8 --pretrained_model_dir model "
    f"--train_dataset.data_loader.data_files instructions.json {ABSENT_KEY}",
    "launch --worker_num 16 --local_worker_num 8 --master_addr 127.0.0.1 --master_port 8118 --node_rank 0 "
    "--cluster_time_out 60 --max_restarts 1 --stop_time_out 60 --log_dir logs --tail_worker_log 0,7 --join True "
    "--bind_core True --bind_numa True --rank_table_file table.json --worker_log_name rank "
    f"--config mllama/finetune_11b {ABSENT_KEY}",
    "launch --workers 2 absent.py argument",
    "modelarts --config absent.yaml --workers 1 --resume_training False",
    f"prepare pairs absent.jsonl {TOKENIZER} ByteTokenizer",
    f"prepare corpus absent.txt {TOKENIZER} ByteTokenizer --eod_id 1 --document line --text_field text "
    "--format text --workers 1",
    f"prepare corpus toy.txt {TOKENIZER} PanguAlphaTokenizer --vocab_file absent.model",
    f"prepare corpus toy.txt {TOKENIZER} PanguAlphaTokenizer --tokenizer.vocab_file absent.model",
    "report absent --output both.html",
    "export absent exported --dtype bfloat16 --tokenizer tokenizer --names mindformers",
]


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line.split()[0])
def test_a_documented_command_and_its_flags_are_understood(line, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("toy.txt").write_text("One document.\n")
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=OSError))
    assert main(shlex.split(line)) == 2
    printed = capfd.readouterr()
    errors = json.loads(printed.out)["errors"] if "--json" in line else printed.err.split("error: ")[1:]
    # The rest of the recipe is checked in the same run, and the files that the command names are not here.
    assert "absent" in errors[0] and all("folder '" in each or "not a folder" in each for each in errors[1:]), errors
