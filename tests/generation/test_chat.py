"""`mindtrain chat`: conversations against transformers', every kind of folder, and its input and output."""

import codecs
import io
import json
import os
import pty
import select
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import peft
import pytest
import torch
import transformers
from helpers import small_recipe, torch_model

import mindtrain
from mindtrain.checkpoint.manifest import ModelRecord
from mindtrain.cli import main
from mindtrain.cli.chat import prepare_chat
from mindtrain.cli.chat_session import Session, piped_lines
from mindtrain.config.generation import GenerationKeys
from mindtrain.config.recipe import load_recipe, with_overrides
from mindtrain.data.tokenizers.classes import ByteTokenizer
from mindtrain.errors import InputError
from mindtrain.generation.chat import Chat
from mindtrain.generation.chat_recipe import chat_recipe
from mindtrain.generation.decoding import Answer
from mindtrain.generation.loading import load_decoder
from mindtrain.generation.predict import predict
from mindtrain.generation.predictor import PREFILL, Predictor
from mindtrain.generation.streaming import decoded
from mindtrain.heartbeat import beating
from mindtrain.parallel.slices import whole
from mindtrain.terminal import printable
from mindtrain.training.job import prepare_job
from mindtrain.training.run_record import model_record

CONTEXT, NEW_TOKENS, END = 300, 8, 256
SHORT = {"seq_length": CONTEXT, "model.model_config.max_new_tokens": NEW_TOKENS}
tokenizer = ByteTokenizer().load()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat") / "model"
    model = torch_model("qwen3", folder, initializer_range=0.3, rope_scaling=None, num_hidden_layers=1)
    tokenizer.save_pretrained(folder)
    return folder, model


@pytest.fixture(scope="module")
def job(tiny):
    return prepare_chat(str(tiny[0]), SHORT)


@pytest.fixture(scope="module")
def decoder(job):
    return load_decoder(job)


def greedy(model, messages):
    ids = torch.tensor([tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)])
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": END, "pad_token_id": END}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :].tolist()


def said(role, content):
    return {"role": role, "content": content}


class Scripted:
    """Stands in for a decoder: it gives these answers in turn, and keeps the prompts."""

    def __init__(self, *answers):
        self.answers, self.prompts = list(answers), []

    def extend(self, answers, end_tokens, images, reuses_cache):
        (answer,) = answers
        self.prompts.append(tokenizer.decode(answer.prompt))
        for token in [*tokenizer.encode(self.answers.pop(0), split_special_tokens=True), END]:
            answer.tokens.append(token)
            answer.finish_reason = "stop" if token in end_tokens else None
            yield
            if answer.finish_reason:
                return


def test_a_conversation_equals_that_of_transformers_and_its_history_is_read_once(tiny, job, decoder, monkeypatch):
    starts, call = [], Predictor.__call__

    def noting(predictor, graph, columns):
        starts[-1] += [int(columns.position_ids[0, 0])] * (graph == PREFILL)
        return call(predictor, graph, columns)

    monkeypatch.setattr(Predictor, "__call__", noting)
    chat, messages = Chat(job, "Be brief."), [said("system", "Be brief.")]
    for question in ("A long first question. " * 6, "你好", "More. " * 12, "Last?"):
        starts.append([])
        pieces = []
        reply = chat.reply(decoder, question, pieces.append)
        messages.append(said("user", question))
        assert reply.token_ids == greedy(tiny[1], messages)
        assert "".join(pieces) == reply.answer == tokenizer.decode(reply.token_ids, skip_special_tokens=True)
        messages.append(said("assistant", reply.answer))
        if len(starts) == 3:
            # The next prompt is another one from its second token on, so the cache is of no use to it.
            chat.history.clear()
            del messages[1:]
    assert starts == [[0, 128], [128], [128, 256], [0]]


def test_a_prompt_that_is_wholly_cached_still_gets_its_logits(decoder):
    first, second = (Answer(0, list(range(128))) for _ in range(2))
    for answer in (first, second):
        list(decoder.extend([answer], (), reuses_cache=True))
    assert first.tokens == second.tokens and len(first.tokens) == NEW_TOKENS


def test_no_heartbeat_splits_a_predictions_answer(job, decoder, monkeypatch, capfd):
    call = Predictor.__call__
    monkeypatch.setattr(Predictor, "__call__", lambda *arguments: (time.sleep(0.2), call(*arguments))[1])
    monkeypatch.setattr("mindtrain.generation.predict.load_decoder", lambda _: decoder)
    monkeypatch.setenv("MINDTRAIN_HEARTBEAT_SECONDS", "0.1")
    with beating("Rank 0"):
        (result,) = predict(replace(job, recipe=with_overrides(job.recipe, {"predict_data": "Hi"})))
    assert len(result["token_ids"]) > 2 and f"> Hi\n{printable(result['answer'])}\n\n" in capfd.readouterr().out


def test_the_oldest_turns_go_and_a_turn_that_is_too_long_changes_nothing(job, caplog):
    chat, model = Chat(job, "S"), Scripted("1", "2", "3", "4")
    for question in ("a" * 120, "b" * 120):
        chat.reply(model, question)
    with pytest.raises(InputError, match="too long: it leaves no room for an answer in 300 tokens"):
        chat.reply(model, "x" * 294)
    with pytest.raises(InputError, match=r"its text holds <\|end\|>, which is a special token"):
        chat.reply(model, "<|end|>")
    assert len(chat.history) == 4 and not caplog.text
    chat.reply(model, "c" * 40)
    kept = f"<|user|>{'b' * 120}<|end|><|assistant|>2<|end|>"
    assert model.prompts[2] == f"<|system|>S<|end|>{kept}<|user|>{'c' * 40}<|end|><|assistant|>"
    assert "The oldest 1 question(s) and answer(s) are forgotten" in caplog.text
    chat.reply(model, "x" * 293)
    assert model.prompts[3] == f"<|system|>S<|end|><|user|>{'x' * 293}<|end|><|assistant|>"


def test_an_answer_that_is_stopped_or_spells_a_special_token_is_kept_as_text(job):
    chat, model, pieces = Chat(job), Scripted("abcdef", "x<|user|>y", ""), []
    reply = chat.reply(model, "1", pieces.append, is_interrupted=lambda: len(pieces) == 2)
    assert (reply.answer, reply.finish_reason) == ("abc", "interrupted")
    assert chat.reply(model, "2").answer == "x<|user|>y"
    chat.reply(model, "3")
    assert model.prompts[2].split("<|end|>")[1:4:2] == ["<|assistant|>abc", "<|assistant|>xy"]


def test_a_token_beyond_the_tokenizers_vocabulary_has_no_text():
    assert decoded([*tokenizer.encode("a"), 300, *tokenizer.encode("b")], tokenizer) == "ab"


def converse(job, model, data, monkeypatch, as_json=False):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data)), "utf-8"))
    output, handler = io.StringIO(), signal.getsignal(signal.SIGINT)
    try:
        return Session(Chat(job), model, output, as_json).run(), output.getvalue()
    finally:
        signal.signal(signal.SIGINT, handler)


def test_piped_turns_are_answered_in_order_as_plain_text(job, monkeypatch, capsys):
    model = Scripted("\x1b]0;title\x07\x9b2J\rOne", "二", "Three")
    data = codecs.BOM_UTF8 + b"A\r\n\r\n  \n\xff\nB\n/clear\n/etc\n/exit\nnever asked"
    assert converse(job, model, data, monkeypatch) == (2, "\\x1b]0;title\\x07\\x9b2J\\rOne\n二\nThree\n")
    assert capsys.readouterr().err.startswith("error: line 4: The turn has bytes that are not valid text.")
    assert model.prompts[::2] == ["<|user|>A<|end|><|assistant|>", "<|user|>/etc<|end|><|assistant|>"]
    assert model.prompts[1].startswith(model.prompts[0])


def test_jsonl_has_a_line_for_every_turn(job, monkeypatch):
    code, text = converse(job, Scripted("a\n\x9b"), b"x" * 400 + b"\nHi", monkeypatch, as_json=True)
    refused, answered = map(json.loads, text.splitlines())
    assert code == 2 and "too long" in refused["error"] and text.isascii()
    assert (answered["prompt"], answered["answer"], answered["finish_reason"]) == ("Hi", "a\n\x9b", "stop")


@pytest.mark.parametrize(("written", "stated"), [("utf-16", "utf-8"), ("utf-8-sig", "gbk"), ("gbk", "gbk")])
def test_piped_input_may_come_from_windows(written, stated):
    source = io.BufferedReader(io.BytesIO("你好\r\nBye".encode(written)))
    assert list(piped_lines(source, stated)) == ["你好", "Bye"]


def train(tiny, records, template, overrides):
    handler = {"type": "AlpacaInstructDataHandler", "template": template}
    changes = {"pretrained_model_dir": str(tiny[0]), "run_mode": "finetune", "model.model_config": {"seq_length": 256}}
    changes |= {"model.model_config.max_new_tokens": 1, "callbacks": [{"type": "CheckpointMonitor"}]}
    return str(mindtrain.train(small_recipe(".", records, changes | overrides, [handler])))


def test_a_run_is_asked_as_it_was_taught(tiny):
    records = [{"system": "Rhyme.", "instruction": question, "output": "Yes"} for question in "AB"]
    job = prepare_chat(train(tiny, records, "alpaca", {"pet_config.lora_rank": 2}), {})
    assert (job.rows.seq_length, job.choice.config.max_new_tokens) == (4096, 1024)
    chat, model, pieces = Chat(job), Scripted("ASSISTANT: One", "ASK", ""), []
    assert chat.reply(model, "1?", pieces.append).answer == "".join(pieces) == "One"
    assert chat.reply(model, "2?").answer == "ASK"
    saved = transformers.AutoTokenizer.from_pretrained(job.saved_tokenizer)
    messages = [said("system", "Rhyme."), said("user", "1?"), said("assistant", "One"), said("user", "2?")]
    assert model.prompts[1] == saved.apply_chat_template(messages, tokenize=False)
    assert "USER: 1? ASSISTANT: One<|end|>" in model.prompts[1] and "### Instruction:\n2?" in model.prompts[1]
    Chat(job, "").reply(model, "3?")
    assert model.prompts[2].startswith("A chat between")


def test_an_adapter_on_a_tied_head_is_merged_as_an_export_merges_it(tmp_path):
    torch_model("llama", "base", num_hidden_layers=1)
    tokenizer.save_pretrained("base")
    lora = {"pet_config": {"lora_rank": 2, "target_modules": ["lm_head"]}, "lr_schedule.learning_rate": 0.1}
    output = train([tmp_path / "base"], [{"instruction": "A", "output": "B"}] * 2, "none", lora)
    Path("base").rename("moved")
    job = prepare_chat(output, {"pretrained_model_dir": "moved"})
    assert main(["export", output, "exported", "--base", "moved"]) == 0
    exported = transformers.AutoModelForCausalLM.from_pretrained("exported")
    head, table = (job.weights.read(f"{name}.weight", whole((260, 32))) for name in ("head", "embedding"))
    assert np.array_equal(head, exported.lm_head.weight.detach()) and not np.allclose(head, table)
    assert not job.choice.config.tie_word_embeddings

    chat, model = Chat(job), Scripted("1", "2")
    assert [chat.reply(model, question).answer for question in "AB"] == ["1", "2"] and model.prompts == ["A", "B"]
    with pytest.raises(InputError, match="--system: the model is given each turn as plain text"):
        Chat(job, "Rhyme.")


@pytest.mark.parametrize(
    "name", ["deepseek_v3/tiny", "glm4_moe/tiny", "mllama/tiny", "pangu_alpha/tiny", "qwen3/dpo_tiny", "bloom/tiny"]
)
def test_a_manifest_is_enough_to_describe_the_model(name, monkeypatch):
    trained = prepare_job(load_recipe(name, {"context.device_target": "CPU"}), 1, reads_inputs=False)
    manifest = Mock(model=ModelRecord.model_validate_json(model_record(trained, None).model_dump_json()))
    monkeypatch.setattr("mindtrain.generation.chat_recipe.checkpoint_named", Path)
    monkeypatch.setattr("mindtrain.generation.chat_recipe.read_manifest", lambda _: manifest)
    if name.startswith("bloom"):
        with pytest.raises(InputError, match="saved is a reward model"):
            chat_recipe("saved", {})
        return
    job = prepare_job(chat_recipe("saved", {}), 1, reads_inputs=False)
    job.problems.raise_any()
    of_a_chat = {*GenerationKeys.model_fields, "seq_length"}
    assert job.choice.config.model_dump(exclude=of_a_chat) == trained.choice.config.model_dump(exclude=of_a_chat)


def test_a_peft_folder_finds_its_base(tiny):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny[0])
    config = peft.LoraConfig(r=2, lora_alpha=16, target_modules=["v_proj"], init_lora_weights="gaussian")
    adapted = peft.get_peft_model(base, config)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight)
    adapted.save_pretrained("adapter")
    job = prepare_chat("adapter", SHORT | {"model.model_config.use_past": False})
    asked = [said("user", "Hi")]
    assert Chat(job).reply(load_decoder(job), "Hi").token_ids == greedy(adapted, asked) != greedy(tiny[1], asked)


def test_what_cannot_chat_is_refused_in_one_line(tiny, capfd, monkeypatch):
    torch_model("llama", "reward", transformers.AutoModelForSequenceClassification, num_labels=1)
    Path("empty/checkpoint").mkdir(parents=True)
    transformers.LlamaConfig(hidden_size=16384, num_hidden_layers=126, num_attention_heads=128).save_pretrained("huge")
    model = str(tiny[0])
    cases = {
        "is a reward model or a classifier": ["reward"],
        "holds no checkpoint": ["empty"],
        "there is no folder './absent'": ["./absent"],
        "is a file": ["reward/config.json"],
        "--run_mode predict": ["huge"],
        "top_p": [model, "--top_p", "2"],
        "--system: not even a short turn": [model, "--system", "x" * 50, "--seq_length", "40"],
        "reads its turns from stdin": [model, "--predict_data", "Hi"],
    }
    monkeypatch.setattr(Predictor, "compile", None)
    capfd.readouterr()
    for message, words in cases.items():
        assert main(["chat", *words]) == 2
        output, errors = capfd.readouterr()
        assert not output and message in errors and errors.count("\n") == 1, errors
    assert sorted(os.listdir()) == ["empty", "huge", "reward"]


@pytest.mark.parametrize(
    ("words", "samples"), [([], False), (["--top_k=3"], True), (["--temperature=0", "--top_p=0.5"], False)]
)
def test_an_option_of_sampling_turns_it_on(tiny, words, samples, monkeypatch):
    def stop(job):
        raise InputError(f"{job.choice.config.do_sample} {job.recipe.seed}")

    errors = io.StringIO()
    monkeypatch.setattr("mindtrain.generation.loading.load_decoder", stop)
    monkeypatch.setattr(sys, "stderr", errors)
    assert main(["chat", str(tiny[0]), "--seed=7", *words]) == 2 and errors.getvalue() == f"error: {samples} 7\n"


def start(folder, *words, **streams):
    environment = os.environ | {"MINDTRAIN_HEARTBEAT_SECONDS": "0.1", "TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    command = [sys.executable, "-m", "mindtrain", "chat", folder, *words]
    return subprocess.Popen(command, env=environment, **streams)


def test_a_pipe_gets_only_the_answers_and_may_close_early(tiny):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with start(
        tiny[0],
        f"--max_new_tokens={NEW_TOKENS}",
        "--seq_length=64",
        "--jsonl",
        "--model.model_config.use_past=False",
        **pipes,
    ) as child:
        child.stdin.write(b"Hi\n")
        child.stdin.flush()
        assert json.loads(child.stdout.readline())["token_ids"] == greedy(tiny[1], [said("user", "Hi")])
        child.stdout.close()
        errors = child.communicate(b"More\n", timeout=300)[1].decode()
    assert child.returncode == 141 and " is still " in errors and "Error" not in errors


def test_a_terminal_edits_lines_stops_an_answer_and_leaves(tiny):
    ours, theirs = pty.openpty()
    with start(tiny[0], "--max_new_tokens=4000", stdin=theirs, stdout=theirs, stderr=theirs) as child:
        os.close(theirs)

        def until(text):
            seen = b""
            while text.encode() not in seen:
                assert select.select([ours], [], [], 300)[0], seen
                seen += os.read(ours, 1)
            return seen.decode(errors="replace")

        try:
            until("Ctrl-D leaves.\r\n")
            until("> ")
            os.write(ours, b"clear\x01/\n")  # Ctrl-A goes to the start of the line.
            seen = until("The conversation is forgotten.") + until("> ")
            os.write(ours, b"Hi\n")
            seen += until("\n") + until("\ufffd")
            child.send_signal(signal.SIGINT)
            seen += until("The answer was stopped.") + until("> ")
            os.write(ours, b"\x04")
            assert child.wait(300) == 0 and " is still " not in seen
        finally:
            child.kill()
            os.close(ours)
