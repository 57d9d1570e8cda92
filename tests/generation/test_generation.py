"""Generated text against transformers', for tiny models and two real ones."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import ready_job, run_workers, save_recipe, torch_model, write_records
from mindspore.graph.api import _cell_graph_executor
from PIL import Image
from vision_helpers import picture, talk, torch_mllama, vision_recipe

from mindtrain.cli import main
from mindtrain.config.generation import GenerationKeys
from mindtrain.config.recipe import load_recipe, parse_recipe, with_overrides
from mindtrain.data.tokenizers.classes import ByteTokenizer
from mindtrain.errors import InputError
from mindtrain.generation import sampling
from mindtrain.generation.decoding import Answer, Decoder
from mindtrain.generation.predict import predict
from mindtrain.generation.predictor import Predictor
from mindtrain.generation.prompts import Prompt
from mindtrain.generation.request import read_request
from mindtrain.generation.streaming import Stream
from mindtrain.parallel.device import start_device
from mindtrain.parallel.host_group import HostGroup
from mindtrain.training.job import prepare_job

# The third spans two calls of prefill, and the fourth makes a batch of its own.
PROMPTS = ["a", "Two words", "A long prompt. " * 10, "你好"]


def recipe_for(model, prompts=PROMPTS, overrides=None, **settings):
    values = {"run_mode": "predict", "pretrained_model_dir": str(model), "context": {"device_target": "CPU"}}
    values |= {
        "predict_data": prompts,
        "predict_batch_size": 3,
        "model": {"model_config": {"max_new_tokens": 12} | settings},
    }
    return with_overrides(parse_recipe(values), overrides or {})


def tiny(family):
    model, tokenizer = torch_model(family, "model", initializer_range=0.3), ByteTokenizer().load()
    tokenizer.save_pretrained("model")
    return model, tokenizer


def greedy(model, tokenizer, prompt, count, **options):
    ids = torch.tensor([tokenizer(prompt)["input_ids"]])
    stated = model.generation_config.eos_token_id
    ends = [tokenizer.eos_token_id, *([] if stated is None else np.ravel(stated).tolist())]
    whole = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, eos_token_id=ends, **options
    )
    return whole[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize(
    "family, settings",
    [
        ("qwen2", {}),
        ("deepseek_v3", {}),
        ("qwen3", {"repetition_penalty": 1.5}),
        ("qwen3_moe", {"capacity_factor": 0.5}),
        ("bloom", {"repetition_penalty": 3.0, "hidden_dropout_rate": 0.5}),
        ("gpt2", {"repetition_penalty": 3.0}),
        ("llama", {"use_past": False}),
    ],
)
def test_greedy_answers_to_unequal_prompts_equal_those_of_transformers(family, settings, monkeypatch):
    model, tokenizer = tiny(family)
    compiled, compile_graph = [], _cell_graph_executor.compile

    def counting(*arguments, **options):
        result = compile_graph(*arguments, **options)
        compiled.append(result[1])
        return result

    monkeypatch.setattr(_cell_graph_executor, "compile", counting)
    results = predict(ready_job(recipe_for("model", **settings)))
    penalty = settings.get("repetition_penalty", 1.0)
    assert [result["token_ids"] for result in results] == [
        greedy(model, tokenizer, prompt, 12, repetition_penalty=penalty) for prompt in PROMPTS
    ]
    assert sum(compiled) == (2 if settings.get("use_past", True) else 1)


def test_mllama_answers_questions_about_pictures_as_in_transformers(tmp_path):
    model, sizes = torch_mllama("model"), {"wide.png": (14, 40), "tall one.png": (60, 15), "big.png": (50, 45)}
    pictures = [picture(name, *size) for name, size in sizes.items()]
    Path("asked.json").write_text(json.dumps([talk("<image>A or <image>?", "left out", image=pictures[1:])]))
    overrides = {"run_mode": "predict", "pretrained_model_dir": "model", "predict_batch_size": 3}
    overrides["predict_data"] = [pictures[0], "What is this?", "No picture here.", "asked.json"]
    overrides["model"] = {
        "model_config": {
            "max_new_tokens": 10,
            "vision_model": {"model_config": {"intermediate_layers_indices": [1, 3]}},
        }
    }
    job = ready_job(vision_recipe(tmp_path, [], overrides))
    results, request = predict(job), read_request(job)
    assert [result["images"] for result in results] == [pictures[:1], [], pictures[1:]]
    request.pictures.chat.save_pretrained("processor")
    processor = transformers.AutoProcessor.from_pretrained("processor", use_fast=False)
    for result, prompt in zip(results, request.prompts):
        images = [Image.open(path) for path in result["images"]]
        inputs = processor(
            [images] if images else None,
            processor.decode(prompt.input_ids),
            add_special_tokens=False,
            return_tensors="pt",
        )
        whole = model.generate(**inputs, max_new_tokens=10, do_sample=False, eos_token_id=[321, 329])
        assert result["token_ids"] == whole[0, len(prompt.input_ids) :].tolist()


@pytest.mark.slow
def test_smollm2_writes_the_same_20_tokens_as_in_transformers(capsys):
    name, prompts = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        ["Once upon a time", "The three primary colours of light are"],
    )
    results = predict(ready_job(recipe_for(name, prompts, {"predict_batch_size": 2}, max_new_tokens=20)))
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    assert [result["token_ids"] for result in results] == [greedy(model, tokenizer, prompt, 20) for prompt in prompts]
    assert len(results[0]["token_ids"]) == 20
    assert "".join(f"> {result['prompt']}\n{result['answer']}\n\n" for result in results) in capsys.readouterr().out


@pytest.mark.slow
def test_pangu_without_its_top_query_layer_has_the_logits_of_the_real_gpt2():
    name, texts = "openai-community/gpt2", ["Hello", "The capital of France is", "def add(a, b):\n    return a +"]
    job = ready_job(recipe_for(name, texts, type="PANGUALPHAConfig", use_top_query_attention=False, use_past=False))
    request = read_request(job)
    job, ids = request.job, [prompt.input_ids for prompt in request.prompts]
    start_device(job.recipe, job.layout)
    predictor = Predictor(job, 0, job.kernels(None))
    predictor.compile().load_weights(job.weights)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    expected = [model(torch.tensor([row])).logits[0, -1].detach() for row in ids]
    np.testing.assert_allclose(Decoder(predictor, HostGroup(0, 1)).read(ids), expected, atol=2e-3)


def test_sampled_answers_follow_the_seed_and_not_the_batch_or_the_workers():
    tiny("llama")
    recipe = recipe_for("model", do_sample=True, top_k=20, top_p=0.9, temperature=2.0)
    first, reseeded = (predict(ready_job(with_overrides(recipe, {"seed": seed}))) for seed in (0, 1))
    assert first != reseeded
    assert Path("output/predictions.1.jsonl").exists()
    run_workers(2, save_recipe(with_overrides(recipe, {"predict_batch_size": 1})), "two")
    assert [json.loads(line) for line in Path("two/predictions.jsonl").read_text().split("\n")[:-1]] == first


@pytest.mark.parametrize("top_k, top_p", [(0, 1.0), (5, 1.0), (0, 0.6), (20, 0.3), (0, 1e-6), (1000, 0.95)])
def test_the_sampling_distribution_is_that_of_transformers(top_k, top_p):
    logits, so_far = np.random.default_rng(0).normal(0, 2, 100).astype(np.float32), [3, 3, 17, 42, 99]
    filters = [transformers.RepetitionPenaltyLogitsProcessor(1.4), transformers.TemperatureLogitsWarper(0.7)]
    filters += [transformers.TopKLogitsWarper(top_k or 100), transformers.TopPLogitsWarper(top_p)]
    expected = transformers.LogitsProcessorList(filters)(torch.tensor([so_far]), torch.tensor(logits[None])).softmax(1)[
        0
    ]
    settings = GenerationKeys(do_sample=True, top_k=top_k, top_p=top_p, temperature=0.7, repetition_penalty=1.4)
    np.testing.assert_allclose(
        sampling.probabilities(sampling.penalised(logits, so_far, 1.4), settings), expected, atol=1e-6
    )
    draws = [sampling.next_token(logits, so_far, settings, (0, number)) for number in range(1000)]
    np.testing.assert_allclose(np.bincount(draws, minlength=100) / 1000, expected, atol=0.06)


def test_the_cache_and_max_decode_length_bound_a_text():
    model, tokenizer = tiny("qwen3")
    (result,) = predict(ready_job(recipe_for("model", ["Two words"], block_size=4, num_blocks=10)))
    assert (result["token_ids"], result["finish_reason"]) == (greedy(model, tokenizer, "Two words", 3), "length")
    for key, settings in (
        ("num_blocks", {"block_size": 3, "num_blocks": 9}),
        ("max_decode_length", {"max_decode_length": 9}),
    ):
        with pytest.raises(
            InputError, match=f"prompt 2: its 9 tokens leave no room .* model.model_config.{key} allows 9"
        ):
            predict(ready_job(recipe_for("model", **settings)))


def test_prompts_come_from_text_files_records_and_conversations():
    _, tokenizer = tiny("llama")
    Path("lines.txt").write_bytes("one\r\n\r\n二\r\n".encode("utf-16"))
    records = write_records(
        "r.jsonl", [{"instruction": "Add", "input": "1 2"}, {"messages": [{"role": "system", "content": "s"}]}]
    )
    request = read_request(ready_job(recipe_for("model", ["lines.txt", records], {"predict_template": "chat"})))
    turns = ["<|user|>one", "<|user|>二", "<|user|>Add\n\n1 2", "<|system|>s"]
    assert [tokenizer.decode(prompt.input_ids) for prompt in request.prompts] == [
        f"{turn}<|end|><|assistant|>" for turn in turns
    ]
    for prompts, message in (
        (["absent.jsonl"], "no file 'absent.jsonl'"),
        ([], "give one or more prompts"),
        ([write_records("b.jsonl", [{"riddle": "?"}])], "b.jsonl, line 1.* needs 'prompt'"),
    ):
        with pytest.raises(InputError, match=message):
            read_request(ready_job(recipe_for("model", prompts)))


@pytest.mark.parametrize(("characters", "said"), [(33, "33"), (100_000, "65536 or more")])
def test_a_text_longer_than_the_row_is_not_scored(characters, said):
    def request(*texts):
        keys = {"run_mode": "predict", "predict_data": list(texts), "model.model_config.seq_length": 32}
        return read_request(prepare_job(load_recipe("bloom/tiny", keys | {"context.device_target": "CPU"}), 1))

    assert len(request("x" * 32).prompts[0].input_ids) == 32
    with pytest.raises(InputError, match=f"prompt 2: its {said} tokens are too many to score, .*seq_length allows 32"):
        request("fits", "x" * characters)


def test_check_reads_the_prompts(capsys):
    tiny("llama")
    assert main(["check", "--config", save_recipe(recipe_for("model"))]) == 0
    assert "Prompts: 4" in capsys.readouterr().out
    assert main(["check", "--config", save_recipe(recipe_for("model", max_decode_length=20))]) == 2
    assert "prompt 3: its 150 tokens leave no room" in capsys.readouterr().err


def test_streaming_shows_whole_characters_as_they_come_and_no_control_sequence():
    tokenizer, output, answer, seen = ByteTokenizer().load(), io.StringIO(), Answer(0, [1]), []
    stream = Stream([Prompt("", {"prompt": "p"}, [1])], [answer], tokenizer, output)
    for token in tokenizer("a好\x1b")["input_ids"]:
        answer.tokens.append(token)
        stream.update()
        seen.append(output.getvalue().removeprefix("> p\n"))
    assert seen == ["a", "a", "a", "a好", "a好\\x1b"]
