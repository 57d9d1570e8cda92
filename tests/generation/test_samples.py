"""`eval_samples`: what is asked, what is kept, and that training does not notice."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import command, metrics, ready_job, save_recipe, small_recipe, stored_tensors, torch_model

import mindtrain
from mindtrain.cli import main
from mindtrain.config.recipe import with_overrides
from mindtrain.data.tokenizers.classes import ByteTokenizer
from mindtrain.generation.decoding import NonFiniteLogits
from mindtrain.generation.evaluating import prepare_answers
from mindtrain.parallel.host_group import ALONE

CHAT = {"type": "AlpacaInstructDataHandler", "template": "chat"}
RECORDS = [{"instruction": "Sky?", "output": "blue"}, {"instruction": "2+2?", "output": "4"}]
tokenizer = ByteTokenizer().load()


def training(overrides, records=RECORDS):
    torch_model("llama", "model", num_hidden_layers=1, initializer_range=0.3)
    tokenizer.save_pretrained("model")
    recipe = small_recipe(".", records, {"run_mode": "finetune", "model.model_config.seq_length": 32}, [CHAT])
    return with_overrides(recipe, {"eval_dataset": recipe.train_dataset.model_dump()} | overrides)


def greedy(folder, question):
    asked = [{"role": "user", "content": question}]
    ids = torch.tensor([tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)])
    options = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": 256, "pad_token_id": 256}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    whole = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return tokenizer.decode(whole[0, ids.shape[1] :], skip_special_tokens=True)


def test_samples_are_those_of_each_steps_weights_and_training_is_unchanged(caplog):
    changes = {"runner_config": {"epochs": 8, "batch_size": 2}, "lr_schedule.learning_rate": 2e-2}
    changes |= {"pet_config": {"lora_rank": 4, "lora_dropout": 0.1}, "model.model_config.use_past": False}
    recipe = training(changes | {"eval_step_interval": 4, "callbacks": [{"type": "CheckpointMonitor"}]})
    plain = mindtrain.train(recipe, {"output_dir": "plain"})
    with caplog.at_level(logging.INFO, "mindtrain"):
        output = mindtrain.train(recipe, {"eval_samples": {"prompts": "Hi", "count": 1, "max_new_tokens": 5}})

    figures = [[(step["loss"], step.get("eval_loss")) for step in metrics(each)] for each in (plain, output)]
    ours, theirs = (stored_tensors(max(each.glob("checkpoint/*8"))) for each in (plain, output))
    assert figures[0] == figures[1] and all(np.array_equal(ours[name], theirs[name]) for name in ours)
    files = {path.name: list(map(json.loads, path.open(encoding="utf-8"))) for path in output.glob("samples/*")}
    assert sorted(files) == ["step_0.jsonl", "step_4.jsonl", "step_8.jsonl"]
    assert main(["export", str(output), "exported"]) == 0
    for name, folder in (("step_0.jsonl", "model"), ("step_8.jsonl", "exported")):
        found = [(line["prompt"], line.get("reference"), line["answer"]) for line in files[name]]
        assert found == [("Hi", None, greedy(folder, "Hi")), ("Sky?", "blue", greedy(folder, "Sky?"))]
    assert files["step_0.jsonl"] != files["step_8.jsonl"] and caplog.text.count("\n  > Sky?\n    ") == 3


KEEPS_SECOND_MODEL = """
import mindtrain
import numpy as np
from mindtrain.training.callbacks import Callback

@mindtrain.register("callback")
class Keep(Callback):
    def on_train_end(self, trainer):
        weights = trainer.answering._second.state.weights
        np.savez(f"rank_{trainer.rank}.npz", **{name: held.value() for name, held in weights.items()})
"""


@pytest.mark.slow
def test_each_card_of_a_split_job_answers_with_all_of_the_newest_weights():
    Path("plugin").mkdir()
    Path("plugin/keep.py").write_text(KEEPS_SECOND_MODEL)
    changes = {"use_parallel": True, "parallel_config.model_parallel": 2, "model.model_config.use_past": False}
    changes |= {"eval_samples": {"count": 2, "max_new_tokens": 2}, "lr_schedule.learning_rate": 2e-2}
    recipe = save_recipe(training(changes | {"callbacks": [{"type": "CheckpointMonitor"}]}))
    words = ["--config", recipe, "--register_path=plugin", "--callbacks.1.type=Keep"]
    finished = command("launch", "--virtual", "--workers=2", *words)
    assert finished.returncode == 0, finished.stderr[-3000:]
    saved = stored_tensors(max(Path("output").glob("checkpoint/*2")))
    for held in map(np.load, ("rank_0.npz", "rank_1.npz")):
        assert len(held) > 10 and all(np.allclose(held[name], saved[name], rtol=2**-8, atol=0) for name in held)
    assert len(Path("output/samples/step_2.jsonl").read_bytes().splitlines()) == 2


def test_one_model_serves_a_metric_and_samples_which_are_asked_with_the_taught_system_prompt():
    changes = {"metric": {"type": "EmF1Metric"}, "model.model_config.max_new_tokens": 2}
    changes |= {"eval_samples": {"prompts": ["A longer one"], "count": 9, "max_new_tokens": 7}}
    evaluation = prepare_answers(ready_job(training(changes, [each | {"system": "S"} for each in RECORDS])), "")
    prompts = evaluation.samples.request.prompts
    assert [prompt.question for prompt in prompts] == ["A longer one", "Sky?", "2+2?"]
    assert tokenizer.decode(prompts[0].input_ids) == "<|system|>S<|end|><|user|>A longer one<|end|><|assistant|>"
    assert evaluation.job.rows.seq_length == 18 + 7

    class Diverged:
        batch, hosts, limits = 9, ALONE, []

        def extend(self, answers, end_tokens, images, max_new_tokens):
            self.limits.append(max_new_tokens)
            if len(answers) == 3:
                raise NonFiniteLogits("The logits are not finite.")
            return []

    Path("output").mkdir(exist_ok=True)
    assert evaluation.run_with(Diverged(), evaluation.job.recipe.output_path / "answers.jsonl")["eval_answers"] == 2
    assert Diverged.limits == [2, 7] and not Path("output/samples.jsonl").exists()


def test_a_question_whose_answer_is_cut_is_passed_over():
    records = [{"instruction": "Long?", "output": "x" * 50}, *RECORDS]
    samples = prepare_answers(ready_job(training({"eval_samples.count": 1}, records)), "").samples
    assert [prompt.shown for prompt in samples.request.prompts] == [{"prompt": "Sky?", "reference": "blue"}]


ON_A_CARD = {"context.device_target": "Ascend"}
LARGE = {"pretrained_model_dir": "", "run_mode": "train", "train_dataset.tokenizer.type": "ByteTokenizer"}
LARGE |= {"eval_dataset.tokenizer.type": "ByteTokenizer", "use_parallel": True, "parallel_config.model_parallel": 8}
LARGE["model.model_config"] = {"type": "llama", "vocab_size": 512, "hidden_size": 8192, "intermediate_size": 28672}
LARGE["model.model_config"] |= {"num_hidden_layers": 20, "num_attention_heads": 64, "seq_length": 32}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eval_dataset": None}, "eval_samples: they are generated at each evaluation, and this run has no data"),
        ({"eval_samples.prompts": "absent.txt"}, "eval_samples.prompts: there is no file 'absent.txt'"),
        ({"eval_samples.prompts": "x" * 40}, "eval_samples.prompts, prompt 1: its 43 tokens leave no room"),
        (ON_A_CARD | {"context.jit_config.jit_level": "O2"}, "at jit_level O2. Run with --eval_samples None"),
        (ON_A_CARD | LARGE, "eval_samples: answers are generated by a second, whole copy of the model"),
    ],
)
def test_check_says_why_there_can_be_no_samples(changes, message, capsys):
    recipe = save_recipe(training({"eval_samples.prompts": "Hi"} | changes))
    main(["check", "--config", recipe])
    assert message in "".join(capsys.readouterr())
    assert main(["check", "--config", recipe, "--eval_samples", "None"]) == 0
