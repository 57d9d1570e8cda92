"""`metric` and `eval_callbacks`: scores by hand, and whole evaluations against transformers."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import metrics, ready_job, save_recipe, small_recipe, torch_model, write_records
from mindspore.mindrecord import FileWriter
from vision_helpers import picture, talk, torch_mllama, vision_recipe

import mindtrain
from mindtrain import registry
from mindtrain.cli import main
from mindtrain.config.recipe import parse_recipe, with_overrides
from mindtrain.data.tokenizers.classes import ByteTokenizer
from mindtrain.errors import InputError
from mindtrain.generation.questions import read_questions
from mindtrain.generation.request import read_request
from mindtrain.metrics import ADGENMetric, EmF1Metric

EM_F1 = {"type": "EmF1Metric"}
PAD = 259
CHAT = {"type": "AlpacaInstructDataHandler", "template": "chat", "tokenizer": {"type": "ByteTokenizer"}}
RECORDS = [{"instruction": "Sky?", "output": "blue"}, {"instruction": "2+2?", "output": "<think>Hm.</think> 4"}]
PLUGIN = """
import mindtrain
from mindtrain.metrics import AnswerMetric
from mindtrain.training.eval_callbacks import EvalCallback

@mindtrain.register("metric")
class Length(AnswerMetric):
    def score(self, answer, reference):
        return {"length": len(answer)}

@mindtrain.register("callback")
class Diary(EvalCallback):
    def on_eval_begin(self, run):
        print("begin", run.step, file=open("diary.txt", "a"))

    def on_eval_end(self, run, figures):
        print("end", figures["eval_answers"], run.answers_file.exists(), file=open("diary.txt", "a"))
"""
tokenizer = ByteTokenizer().load()


@pytest.fixture
def plugin():
    Path("plugin").mkdir()
    Path("plugin/own.py").write_text(PLUGIN)
    yield {"register_path": "plugin", "metric": [EM_F1, {"type": "Length"}], "eval_callbacks": [{"type": "Diary"}]}
    registry.forget_user_code()


def mindrecord(rows):
    writer = FileWriter("data.mindrecord", overwrite=True)
    writer.add_schema({name: {"type": "int32", "shape": [-1]} for name in rows[0]})
    writer.write_raw_data([{name: np.array(values, np.int32) for name, values in row.items()} for row in rows])
    writer.commit()
    return {"type": "MindDataset", "dataset_dir": "data.mindrecord"}


def evaluation(loader, overrides):
    tokenizer.save_pretrained("model")
    values = {"run_mode": "eval", "pretrained_model_dir": "model", "context": {"device_target": "CPU"}}
    values |= {"model": {"model_config": {"seq_length": 32, "max_new_tokens": 6}}, "runner_config": {"batch_size": 2}}
    return with_overrides(parse_recipe(values | {"eval_dataset": {"data_loader": loader}}), overrides)


def training(overrides, records=RECORDS, handlers=(CHAT,)):
    recipe = small_recipe(".", records, {"model.model_config.seq_length": 40}, handlers)
    return with_overrides(recipe, {"eval_dataset": recipe.train_dataset.model_dump(), "metric": EM_F1} | overrides)


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize(
    ("keys", "answer", "reference", "em", "f1"),
    [
        ({}, "《红楼梦》。\n问：", "红楼梦", 100, 100),
        ({}, "北京市海淀", "北京海淀区", 0, 40),  # The longest shared run is 2 of 5 characters.
        ({}, "约3.5米", "3.5米", 0, 80),
        ({}, "red car", "blue bus", 0, 0),
        ({}, "", "a", 0, 0),
        ({"rules": "squad"}, "The Eiffel  Tower.", "eiffel tower", 100, 100),
        ({"rules": "squad", "first_line_only": False}, "tower of\nEiffel", "an Eiffel Tower", 0, 80),
    ],
)
def test_exact_match_and_f1(keys, answer, reference, em, f1):
    assert EmF1Metric(**keys).score(answer, reference) == pytest.approx({"em": em, "f1": f1})


def test_rouge_and_bleu_count_an_empty_answer_as_zero():
    metric = ADGENMetric()
    scores = [metric.score(answer, "a b c d e") for answer in ("a b c x", " ")]
    # The 7 characters have 6 of 7, 5 of 6, 4 of 5 and 3 of 4 n-grams right, and the reference has 9.
    bleu = math.exp(1 - 9 / 7) * (3 / 7) ** 0.25
    by_hand = {"rouge_1": 6 / 9, "rouge_2": 4 / 7, "rouge_l": 6 / 9, "bleu_4": bleu}
    assert metric.summarise(scores) == pytest.approx({name: 50 * value for name, value in by_hand.items()})


def test_an_evaluation_of_mindformers_files_scores_what_transformers_generates(plugin):
    model, rows, expected = torch_model("llama", "model", initializer_range=0.3, eos_token_id=256), [], []
    for prompt in ("Why", "A longer one", "Third"):
        ids = tokenizer.encode(prompt)
        new = model.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :].tolist()
        expected.append(tokenizer.decode(new, skip_special_tokens=True))
        rows.append({"input_ids": ids + [PAD] * (32 - len(ids)), "labels": [*(new if not rows else ids), PAD]})
    changes = {"eval_dataset.pad_token_id": PAD, "metric.0.first_line_only": False}
    output = mindtrain.train(with_overrides(evaluation(mindrecord(rows), plugin), changes))
    assert [(line["prompt"], line["answer"]) for line in lines(output / "answers.jsonl")][1:] == [
        ("A longer one", expected[1]),
        ("Third", expected[2]),
    ]
    (figures,) = lines(output / "eval.json")
    length = np.mean([len(text.strip()) for text in expected])
    assert figures == pytest.approx({"eval_em": 100 / 3, "eval_f1": 100 / 3, "eval_length": length, "eval_answers": 3})
    assert Path("diary.txt").read_text() == "begin 0\nend 3 True\n"


def test_training_scores_its_newest_weights_at_each_evaluation(plugin):
    changes = {"runner_config": {"epochs": 30, "batch_size": 2}, "lr_schedule.learning_rate": 1e-2}
    changes |= {"eval_step_interval": 2, "model.model_config.max_new_tokens": 6}
    changes |= {"model.model_config.use_past": False}  # One graph fewer to compile.
    records = [RECORDS[0], {"instruction": "2+2?", "output": "4"}]
    recipe = training(plugin | changes, records)
    evaluated = [line for line in metrics(mindtrain.train(recipe)) if "eval_loss" in line]
    assert (evaluated[0]["eval_em"], evaluated[-1]["eval_em"], evaluated[-1]["eval_length"]) == (0, 100, 2.5)
    assert [line["answer"] for line in lines("output/answers/step_30.jsonl")] == ["blue", "4"]
    assert Path("diary.txt").read_text().startswith("begin 0\nend 2 True\nbegin 2\n")


def test_questions_are_asked_as_the_data_would_be_taught():
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd")]
    packed = [CHAT, {"type": "PackingHandler", "seq_length": 40}]
    questions = read_questions(ready_job(training({}, [*RECORDS, {"messages": turns}], packed)))
    assert dict(zip((prompt.shown["prompt"] for prompt in questions.request.prompts), questions.references)) == {
        "<|user|>Sky?<|end|><|assistant|>": "blue",
        "<|user|>2+2?<|end|><|assistant|>": "4",
        "<|user|>a<|end|><|assistant|>b<|end|><|user|>c<|end|><|assistant|>": "d",
    }
    torch_model("llama", "model")
    held_out = {"eval_dataset": None, "train_dataset.validation_split": 1, "model.model_config.seq_length": 400}
    recipe = training(held_out | {"run_mode": "eval"}, RECORDS, [CHAT | {"template": "alpaca"}])
    assert read_questions(ready_job(recipe)).references in (["blue"], ["4"])


def test_questions_keep_their_pictures_and_a_processor_limits_those_of_prompts():
    torch_mllama("model")
    pictures = [picture(f"{number}.png", 20, 20) for number in range(2)]
    changes = {
        "run_mode": "eval",
        "pretrained_model_dir": "model",
        "metric": EM_F1,
        "train_dataset.validation_split": 1,
    }
    changes["model"] = {"model_config": {"vision_model": {"model_config": {"intermediate_layers_indices": [1, 3]}}}}
    records = [talk("<image>What?", "A square.", image=name) for name in pictures]
    recipe = vision_recipe(".", records, changes | {"eval_dataset": None})
    questions = read_questions(ready_job(recipe))
    (prompt,) = questions.request.prompts
    assert questions.references == ["A square."] and "<|image|>What?" in prompt.shown["prompt"]
    assert questions.request.image_columns([prompt]).pixel_values.any()
    template = {"type": "MllamaProcessor", "mode": "predict", "max_num_images": 1, "context_length": 64}
    processor = {"type": "BaseXModalToTextProcessor", "model_transform_template": template}
    changes = {"run_mode": "predict", "predict_data": [*pictures, "Which?"], "processor": processor}
    with pytest.raises(InputError, match="it has 2 images, but processor.model_transform_template.max_num_images is 1"):
        read_request(ready_job(with_overrides(recipe, changes)))


def test_check_shows_the_questions(capsys):
    torch_model("llama", "model")
    assert main(["check", "--config", save_recipe(training(SPLIT))]) == 0
    assert main(["check", "--config", save_recipe(training({"run_mode": "eval"}))]) == 0
    shown = capsys.readouterr().out
    assert "Questions to answer: 2" in shown and "<|assistant|>\nIts reference answer:\n  blue" in shown


SPLIT = {"context.device_target": "Ascend", "use_parallel": True, "parallel_config.model_parallel": 2}
WHOLE_GRAPH = {"context.device_target": "Ascend", "context.jit_config.jit_level": "O2"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metric": EM_F1 | {"rule": "squad"}, "do_eval": False}, "metric.rule: unknown key"),
        ({"metric": {"type": "EmF1"}, "run_mode": "predict"}, "unknown metric type 'EmF1'"),
        ({"metric": [EM_F1, EM_F1]}, "two figures called 'em'"),
        ({"metric": {"type": "PromptAccMetric"}}, "set task.type to prompt_classification"),
        (WHOLE_GRAPH, "Train with --metric None, and then score a checkpoint"),
        (WHOLE_GRAPH | {"run_mode": "eval", "metric": [EM_F1, {"type": "PerplexityMetric"}]}, "Evaluate twice"),
        ({"model.model_config.seq_length": 16}, "1 record(s) are cut short"),
        ({"model.model_config.max_decode_length": 7}, "eval_dataset, row 1: its 7 tokens leave no room"),
        ({"eval_callbacks": [{"type": "MFLossMonitor"}]}, "eval_callbacks.0.type: MFLossMonitor has no hook"),
        ({"eval_callbacks": [{"type": "ObsMonitor", "every": 1}], "do_eval": False}, "eval_callbacks.0.every"),
        ({"task": {"type": "prompt_classification"}}, "train_dataset: prompt classification only evaluates"),
    ],
)
def test_check_refuses_what_could_not_be_computed(changes, message, capsys):
    assert main(["check", "--config", save_recipe(training(changes))]) == 2
    assert message in "".join(capsys.readouterr())


def test_data_of_the_wrong_kind_is_refused():
    corpus = training({"processor.tokenizer.type": "ByteTokenizer"}, [{"input_ids": [1, 2, 3]}], ())
    with pytest.raises(InputError, match="eval_dataset: it has no prompts with answers"):
        read_questions(ready_job(corpus))
    apart = {
        "processor.tokenizer.type": "ByteTokenizer",
        "eval_dataset.data_loader": mindrecord([{"input_ids": [1, 2, 3], "labels": [7, 8, 9]}]),
    }
    with pytest.raises(InputError, match="eval_dataset: its labels hold only each prompt's answer"):
        read_questions(ready_job(training(apart)))


def test_prompt_classification_matches_transformers():
    model, rng = torch_model("gpt2", "model"), np.random.default_rng(0)
    ids, mask = rng.integers(0, 256, (5, 3, 32)), np.zeros((5, 3, 32), int)
    for row in mask.reshape(-1, 32):
        row[rng.integers(1, 9) : rng.integers(10, 33)] = 1
    ids[4], mask[4] = ids[4, 0], mask[4, 0]  # A tie goes to the first choice.
    flat = torch.tensor(ids.reshape(-1, 32))
    each = torch.nn.functional.cross_entropy(model(flat).logits[:, :-1].transpose(1, 2), flat[:, 1:], reduction="none")
    losses = (each.detach().numpy().reshape(5, 3, -1) * mask[..., 1:]).sum(2) / mask.sum(2)
    labels = [*losses[:3].argmin(1), losses[3].argmax(), 1]
    rows = [{"input_ids": a.ravel(), "attention_mask": b.ravel(), "labels": [c]} for a, b, c in zip(ids, mask, labels)]
    changes = {"model.arch.type": "PanguAlphaPromptTextClassificationModel", "model.model_config.num_labels": 3}
    recipe = evaluation(mindrecord(rows), changes | {"metric": {"type": "PromptAccMetric"}})
    expected = {"eval_loss": losses[range(5), labels].mean(), "eval_prompt_accuracy": 0.6, "eval_targets": 5}
    assert lines(mindtrain.train(recipe) / "eval.json") == [pytest.approx(expected, 1e-5)]


def test_choices_may_be_text_for_any_model():
    torch_model("llama", "model")
    records = [{"prompt": "Sky:", "choices": [" red", " blue"], "label": 1}]
    records += [{"prompt": ["Cars: ", "Food: "], "choices": "soup", "label": 1}]
    loader = {"type": "HFDataLoader", "path": "json", "data_files": write_records("data.jsonl", records)}
    recipe = evaluation(loader, {"task": {"type": "prompt_classification"}, "eval_dataset_task.num_labels": 2})
    dataset = ready_job(recipe).datasets["eval_dataset"]
    assert dataset.show(0).split("\n") == ["  wrong:  Sky:[[ red]]", "  right:  Sky:[[ blue]]"]
    assert dataset.show(1).split("\n") == ["  wrong:  Cars: [[soup]]", "  right:  Food: [[soup]]"]
    write_records("data.jsonl", [records[0] | {"label": 2}])
    with pytest.raises(InputError, match="data.jsonl, line 1.*: label should be the right choice's place, from 0 to 1"):
        ready_job(recipe)
