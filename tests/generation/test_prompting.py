"""A model is asked as it was taught, and stops."""

import gzip
import json
from pathlib import Path

import pytest
import torch
import transformers
from chat_helpers import REWRITING, SIMPLE, assistant, call, chat_recipe, chat_tokenizer, short, user
from helpers import ready_job, small_recipe, torch_model, write_records

import mindtrain
from mindtrain.config.recipe import parse_recipe, with_overrides
from mindtrain.data.files.file_options import FileOptions
from mindtrain.errors import InputError
from mindtrain.export.exporting import export
from mindtrain.generation.predict import predict
from mindtrain.generation.prompts import prompt_records
from mindtrain.generation.request import read_request

CHATS = {"Red?": "Rose.", "Blue?": "Sea."}


def prediction(folder, prompts, **keys):
    values = {
        "run_mode": "predict",
        "context": {"device_target": "CPU"},
        "model": {"model_config": {"seq_length": 600}},
    }
    return with_overrides(parse_recipe(values | {"pretrained_model_dir": str(folder), "predict_data": prompts}), keys)


def asked(records, source=REWRITING, has_bos=False, **keys):
    torch_model("llama", "model", vocab_size=264)
    tokenizer = chat_tokenizer(source, "model", has_bos)
    request = read_request(ready_job(prediction("model", [write_records("asked.jsonl", records)], **keys)))
    return [short(tokenizer.decode(prompt.input_ids)).replace("\n", "") for prompt in request.prompts]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [user("C?"), assistant("Secret.")], "system": "S.", "history": [["A?", "B."]]},
        {"system": "S.", "history": [["A?", "B."]], "instruction": "C?", "output": "Secret.", "text": "C? Secret."},
        {"conversations": [{"from": role, "value": text} for role, text in [("system", "S."), ("human", "A?"), ("gpt", "B."), ("human", "C?")]]},  # noqa: E501
        {"system": "S.", "history": [["A?", "B."]], "prompt": "C?", "chosen": "Secret.", "rejected": "No."},
    ],
)  # fmt: skip
@pytest.mark.parametrize("template", ["auto", "chat"])
def test_a_prompt_keeps_its_context_and_never_holds_its_answer(record, template):
    assert asked([record], predict_template=template) == ["«system:S.»«user:A?»«assistant:B.»«user:C?»«assistant:"]


def test_a_prompt_carries_tools_results_and_options():
    turns = [user("Wet?"), assistant(None, tool_calls=[call("rain", {})]), {"role": "tool", "content": "9"}]
    record = {"tools": [{"name": "rain"}], "messages": turns, "chat_template_kwargs": {"enable_thinking": False}}
    (prompt,) = asked([record])
    assert prompt.startswith('«tools {"type": "function", "function": {"name": "rain"}}»«user:Wet?»')
    assert prompt.endswith("</call>»«tool:9»«assistant:<think></think>")
    with pytest.raises(InputError, match="asked.jsonl, line 1.*the chat template leaves out tool calls"):
        asked([record], SIMPLE)


@pytest.mark.parametrize(
    ("name", "content", "record"),
    [
        ("a.txt", b'{"prompt": "Red?", "completion": "Rose."}', {"prompt": "Red?", "completion": "Rose."}),
        ("a.txt", b"Held out\r\nPrompt\tanswer\r\nRed?\tRose.\r\n", {"prompt": "Red?", "answer": "Rose."}),
        ("a.txt", b'{"colour": "red"} is JSON?', {"text": '{"colour": "red"} is JSON?'}),
        ("a.txt.gz", gzip.compress(b"Red, or blue?"), {"text": "Red, or blue?"}),
        ("a.csv", b"My prompts\nprompt\nRed?", {"prompt": "Red?"}),
    ],
    ids=["json", "table", "other json", "gzip", "title"],
)
def test_a_file_of_prompts_is_read_by_what_it_holds(name, content, record):
    Path(name).write_bytes(content)
    assert [found for _, found, _ in prompt_records("predict_data", [name], FileOptions())] == [record]


def test_a_folder_is_not_asked_as_a_prompt():
    Path("asked").mkdir()
    with pytest.raises(InputError, match="'./asked' is a folder"):
        list(prompt_records("predict_data", ["./asked"], FileOptions()))


def test_check_words_a_sample_of_the_prompts_and_counts_the_rest():
    torch_model("llama", "model", vocab_size=264)
    chat_tokenizer(SIMPLE, "model")
    request = read_request(ready_job(prediction("model", list("abcde"))), sample_size=2)
    assert (len(request.prompts), request.unread_records) == (2, 3)


def test_a_bare_text_gets_one_bos_and_names_its_unused_fields(caplog):
    assert asked([{"text": "«Rain".replace("«", "<|open|>")}, {"text": "Rain", "id": 4}], has_bos=True) == ["«Rain"] * 2
    assert "predict_data: these fields are not used: 'id'" in caplog.text


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A base model, whose EOS is not the token that ends a turn, after it has learnt two chats by heart."""
    folder = tmp_path_factory.mktemp("tuned")
    tokenizer = chat_tokenizer(REWRITING, folder / "model")
    torch_model("qwen3", folder / "model", vocab_size=264, eos_token_id=tokenizer.eos_token_id, rope_scaling=None)
    records = [{"messages": [user(question), assistant(answer)]} for question, answer in CHATS.items()]
    keys = {"model.model_config.seq_length": 56, "runner_config.epochs": 60, "runner_config.batch_size": 2}
    keys |= {"lr_schedule.learning_rate": 1e-2, "conversations.chat_template_kwargs": {"enable_thinking": False}}
    output = mindtrain.train(
        small_recipe(folder, records, keys, [{"type": "AlpacaInstructDataHandler", "template": "chat"}])
    )
    export(Path(output), folder / "exported")
    return folder


def test_a_tuned_base_model_stops_under_transformers_own_generate(tuned):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned / "exported")
    model = transformers.AutoModelForCausalLM.from_pretrained(tuned / "exported")
    assert tokenizer.eos_token == "<|end|>"
    for question, answer in CHATS.items():
        ids = tokenizer.apply_chat_template([user(question)], add_generation_prompt=True, return_tensors="pt")
        whole = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=30, do_sample=False)
        assert tokenizer.decode(whole[0, ids.shape[1] :]) == f"{answer}<|close|>"


def test_its_checkpoint_is_prompted_as_it_was_taught_with_no_word_of_a_template(tuned):
    keys = {"load_checkpoint": str(tuned / "output"), "model.model_config.max_new_tokens": 30}
    results = predict(ready_job(prediction(tuned / "model", list(CHATS), **keys)))
    assert [(each["answer"], each["finish_reason"]) for each in results] == [(text, "stop") for text in CHATS.values()]


def test_its_export_is_too_unless_the_recipe_says_otherwise(tuned):
    def request(**keys):
        made = read_request(ready_job(prediction(tuned / "exported", ["Red?"], **keys)))
        return short(made.tokenizer.decode(made.prompts[0].input_ids)), made.tokenizer.decode(sorted(made.end_tokens))

    assert request() == ("«user:Red?»\n«assistant:<think></think>", "<|end|><|close|>")
    assert request(predict_template="none") == ("Red?", "<|end|><|close|>")


@pytest.mark.parametrize(
    ("template", "record"),
    [
        ("alpaca", {"instruction": "Red?", "output": "Rose."}),
        ("alpaca", {"messages": [user("Red?"), assistant("Rose.")]}),
        ("none", {"prompt": "Red?", "completion": "Rose."}),
    ],
)
def test_a_saved_tokenizer_remembers_each_template(template, record):
    dataset = ready_job(chat_recipe([record], template=template)).datasets["train_dataset"]
    torch_model("llama", "tuned", vocab_size=264)
    dataset.loader.tokenizer().save_pretrained("tuned")
    ids, targets, _ = dataset.sample(0)
    before_answer = ids[: (targets != -100).argmax() + 1].tolist()
    other_forms = write_records("asked.jsonl", [{"prompt": "Red?"}, {"messages": [user("Red?")]}])
    prompts = ["Red?", "data.jsonl", *[other_forms] * (template == "alpaca")]
    request = read_request(ready_job(prediction("tuned", prompts)))
    assert {tuple(prompt.input_ids) for prompt in request.prompts} == {tuple(before_answer)}
    assert request.tokenizer.apply_chat_template([user("Red?")], add_generation_prompt=True) == before_answer
    assert json.loads(Path("tuned/tokenizer_config.json").read_text())["taught_with"]["template"] == template
