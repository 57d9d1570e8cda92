"""From records to batches. The byte tokenizer makes every expected label readable as text."""

import json

import numpy as np
import pytest
import tokenizers
import transformers
from helpers import random_samples, ready_job, small_recipe, write_records
from mindspore.mindrecord import FileWriter

from mindtrain.data.sampler import Sampler
from mindtrain.data.tokenizers.classes import ByteTokenizer
from mindtrain.errors import InputError

BYTES = ByteTokenizer().load()
CHAT = {"type": "AlpacaInstructDataHandler", "template": "chat", "tokenizer": {"type": "ByteTokenizer"}}
PACK = {"type": "PackingHandler"}
# Like Qwen3's: earlier answers lose their reasoning, and the last gets an empty block if it has none.
REWRITING_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>\n"
    "{% if m.role != 'assistant' %}{{ m.content }}"
    "{% elif not loop.last %}{{ m.content.split('</think>')[-1] }}"
    "{% elif '</think>' in m.content %}{{ m.content }}"
    "{% else %}<think></think>{{ m.content }}{% endif %}<|end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


def whole_batch(folder, records, handlers, seq_length, **overrides):
    overrides = {"model.model_config.seq_length": seq_length} | overrides
    dataset = ready_job(small_recipe(folder, records, overrides, handlers)).datasets["train_dataset"]
    return dataset.batch(range(len(dataset)), np.arange(len(dataset)))


def taught(batch, row=0):
    """The supervised text, having checked that each target is the very next token."""
    targets = np.flatnonzero(batch.labels[row] != -100)
    assert (batch.labels[row, targets] == batch.input_ids[row, targets + 1]).all()
    return BYTES.decode(batch.labels[row, targets])


def text(batch, row=0):
    return BYTES.decode(batch.input_ids[row, : batch.lengths[row, 0]])


def test_the_alpaca_prompt_is_upstreams_with_a_real_eos(tmp_path):
    records = [
        {"instruction": "Add.", "input": "1 {x}", "output": "2"},
        {"instruction": "Hi.", "input": None, "output": "Yo"},
    ]
    batch = whole_batch(tmp_path, records, [CHAT | {"template": "alpaca"}], 512)
    system = (
        "A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, "
        "detailed, and polite answers to the user's questions. USER: Below is an instruction that describes a task"
    )
    request = "Write a response that appropriately completes the request.\n\n### Instruction:\n"
    assert text(batch, 0) == (
        f"{system}, paired with an input that provides further context. {request}Add.\n\n"
        "### Input:\n1 {x}\n\n### Response: ASSISTANT: 2<|end|>"
    )
    assert text(batch, 1) == f"{system}. {request}Hi.\n\n### Response: ASSISTANT: Yo<|end|>"
    assert taught(batch) == "ASSISTANT: 2<|end|>"


def test_packed_words_predict_the_next_word_and_one_eos_though_it_is_also_the_pad(tmp_path):
    words = ["?", "</s>", "one", "two", "three", "ASSISTANT:"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="</s>").save_pretrained(
        "words"
    )
    handler = {"type": "AlpacaInstructDataHandler", "tokenizer": {"pretrained_model_dir": "words"}}
    records = [{"instruction": "Count.", "output": "one two three"}] * 2
    batch = whole_batch(tmp_path, records, [handler, PACK], 128, **{"train_dataset.pad_token_id": 1})
    assert len(batch.labels) == 1 and batch.input_ids[0, -1] == 1
    pairs = [(words[token], words[label]) for token, label in zip(batch.input_ids[0], batch.labels[0]) if label != -100]
    assert (
        pairs == [("?", "ASSISTANT:"), ("ASSISTANT:", "one"), ("one", "two"), ("two", "three"), ("three", "</s>")] * 2
    )


@pytest.mark.parametrize("last", ["<think>b</think>two", "two"])
def test_a_template_that_rewrites_earlier_turns(tmp_path, last):
    BYTES.save_pretrained("bytes")
    handler = CHAT | {"tokenizer": {"pretrained_model_dir": "bytes", "chat_template": REWRITING_TEMPLATE}}
    turns = [
        ("system", "two"),
        ("user", "one?"),
        ("assistant", "<think>a</think>one"),
        ("user", "two"),
        ("assistant", last),
    ]
    messages = [{"role": role, "content": content} for role, content in turns]
    batch = whole_batch(tmp_path, [{"messages": messages}], [handler], 128)
    assert text(batch) == BYTES.apply_chat_template(messages, chat_template=REWRITING_TEMPLATE, tokenize=False)
    assert taught(batch) == f"one<|end|>{last if 'think' in last else '<think></think>two'}<|end|>"


@pytest.mark.parametrize(
    "record",
    [
        {"history": [["a", "b"]], "instruction": "c", "output": 4},
        {"conversations": [{"from": role, "value": value} for role, value in zip(["human", "gpt"] * 2, "abc4")]},
    ],
)
def test_multi_turn_forms(tmp_path, record):
    assert taught(whole_batch(tmp_path, [record], [CHAT], 32)) == "b<|end|>4<|end|>"
    assert (
        taught(whole_batch(tmp_path, [record], [CHAT | {"template": "alpaca"}], 512))
        == "ASSISTANT: b<|end|>ASSISTANT: 4<|end|>"
    )


def test_prompts_longer_than_a_row_are_counted_and_none_left_is_an_error(tmp_path, caplog):
    short, long = {"instruction": "a", "output": "b"}, {"instruction": "a" * 40, "output": "b"}
    assert len(whole_batch(tmp_path, [long, *[short] * 9], [CHAT], 16).labels) == 9
    assert "dropped 1 of 10 records" in caplog.text
    with pytest.raises(InputError, match="2 of its 2 records would be dropped: .* no room .* seq_length 16"):
        whole_batch(tmp_path, [long, long], [CHAT], 16)


def counting(*lengths):
    starts = np.cumsum([1, *lengths])
    return [{"input_ids": list(range(start, stop))} for start, stop in zip(starts.tolist(), starts[1:].tolist())]


def test_pack_keeps_order_and_no_label_crosses_a_boundary(tmp_path, caplog):
    batch = whole_batch(tmp_path, counting(3, 2, 9, 4), [PACK], 6, **{"train_dataset.max_dropped_share": 0.25})
    assert batch.input_ids.tolist() == [[1, 2, 3, 4, 5, 0], [15, 16, 17, 18, 0, 0]]
    assert batch.labels.tolist() == [[2, 3, -100, 5, -100, -100], [16, 17, 18, -100, -100, -100]]
    assert batch.position_ids.tolist() == [[0, 1, 2, 0, 1, 0], [0, 1, 2, 3, 0, 1]]
    assert batch.lengths.ravel().tolist() == [5, 4]
    np.testing.assert_allclose(batch.target_weights, 1 / 6)
    assert "dropped 1 of 4 records, because they are longer than train_dataset.data_loader.handler.0" in caplog.text


@pytest.mark.parametrize(
    ("strategy", "lengths", "padding"),
    [("pack", [4, 7, 9, 3], "42.5%"), ("best_fit", [10, 10, 3], "23.3%"), ("truncate", [10, 10, 3], "23.3%")],
)
def test_each_strategy_reports_its_padding(tmp_path, caplog, strategy, lengths, padding):
    caplog.set_level("INFO")
    batch = whole_batch(tmp_path, counting(4, 7, 6, 3, 3), [PACK | {"pack_strategy": strategy}], 10)
    assert sorted(batch.lengths.ravel().tolist()) == sorted(lengths)
    assert f"{strategy} put 5 samples in {len(lengths)} rows of 10 tokens; {padding} is padding" in caplog.text


def test_truncate_fills_rows_and_loses_no_target(tmp_path):
    batch = whole_batch(tmp_path, counting(3, 7), [PACK | {"pack_strategy": "truncate"}], 4)
    assert batch.input_ids.tolist() == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 0, 0]]
    assert batch.labels.tolist() == [[2, 3, -100, 5], [6, 7, 8, 9], [10, -100, -100, -100]]
    assert batch.position_ids.tolist() == [[0, 1, 2, 0], [0, 1, 2, 3], [0, 1, 0, 1]]


@pytest.mark.parametrize("labels", [[-100, -100, 3, 4, -100], [-100, 3, 4, -100, -100]], ids=["unshifted", "shifted"])
def test_labels_from_other_tools_are_shifted_exactly_once(tmp_path, labels):
    batch = whole_batch(tmp_path, [{"input_ids": [1, 2, 3, 4, 0], "labels": labels}], [], 5)
    assert batch.labels.tolist() == [[-100, 3, 4, -100, -100]]
    assert batch.lengths.item() == 4


@pytest.mark.parametrize("mask", ["loss_mask", "attention_mask"])
def test_masked_labels_say_nothing_about_the_shift(tmp_path, mask):
    record = {"input_ids": [1, 2, 3, 9], "labels": [-100, 2, 3, 0], mask: [1, 1, 1, 0]}
    assert whole_batch(tmp_path, [record], [], 4).labels.tolist() == [[2, 3, -100, -100]]


REPEATED = {"input_ids": [1, 2, 3, 4, 5], "labels": [-100, 2, 3, 4, 5]}
SHIFTED = {"input_ids": [1, 2, 3, 4, 5], "labels": [2, 3, 4, 5, 6]}


@pytest.mark.parametrize("place", [0, 120, 230])
@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        (REPEATED, SHIFTED, "its labels differ from input_ids, but those of most records repeat them"),
        (SHIFTED, REPEATED, "its labels repeat input_ids, but those of most records are already shifted"),
        (REPEATED, REPEATED | {"labels": [1, 2, 3, 9, 5]}, "except that label 4 is 9 where the token is 4"),
    ],
    ids=["shifted", "repeated", "one label"],
)
def test_the_one_record_whose_labels_are_written_another_way_is_named(tmp_path, usual, odd, message, place):
    records = [usual] * place + [odd] + [usual] * (230 - place)
    with pytest.raises(InputError, match=f"record {place + 1}: .*{message}"):
        whole_batch(tmp_path, records, [], 5)


def test_labels_that_all_end_in_another_token_are_not_taken_as_shifted(tmp_path):
    with pytest.raises(InputError, match="record 1: its labels repeat input_ids, except that label 5 is 0"):
        whole_batch(tmp_path, [REPEATED | {"labels": [1, 2, 3, 4, 0]}] * 3, [PACK], 5)


def test_among_shifted_records_a_doubled_token_is_no_repeat_and_bare_ids_are_still_shifted(tmp_path):
    records = [SHIFTED, {"input_ids": [7, 7, 7], "labels": [7, 7, -100]}, {"input_ids": [1, 2, 3]}]
    assert whole_batch(tmp_path, records, [], 5).labels[:, :3].tolist() == [[2, 3, 4], [7, 7, -100], [2, 3, -100]]


@pytest.mark.parametrize(("seen", "hidden"), [(1, 0), (0, 1), (0.0, -1e9)])
def test_a_square_mask_keeps_its_samples_apart(tmp_path, seen, hidden):
    sees = [[1, 0, 0, 0, 0], [1, 1, 0, 0, 0], [1, 1, 1, 0, 0], [0, 0, 0, 1, 0], [0, 0, 0, 1, 1]]
    record = {"input_ids": [1, 2, 3, 4, 5], "attention_mask": np.where(sees, seen, hidden).tolist()}
    batch = whole_batch(tmp_path, [record], [], 5)
    assert (batch.position_ids.tolist(), batch.labels.tolist()) == ([[0, 1, 2, 0, 1]], [[2, 3, -100, 5, -100]])


def test_naming_one_mindrecord_shard_reads_its_siblings(tmp_path):
    writer = FileWriter(str(tmp_path / "set.mindrecord"), shard_num=2)
    writer.add_schema({"input_ids": {"type": "int32", "shape": [-1]}})
    writer.write_raw_data([{"input_ids": np.arange(5, dtype=np.int32)}] * 6)
    writer.commit()
    loader = {"train_dataset.data_loader": {"type": "MindDataset", "dataset_dir": "set.mindrecord0"}}
    assert len(whole_batch(tmp_path, [], [], 4, **loader).labels) == 6


def test_a_data_folder_gives_only_the_files_named_for_the_split(tmp_path):
    (tmp_path / "both").mkdir()
    for name, lengths in (("train", [3]), ("eval", [2, 2])):
        write_records(f"both/{name}.jsonl", counting(*lengths))
    assert whole_batch(tmp_path, [], [], 4, **{"train_dataset.data_loader.dataset_dir": "both"}).lengths.tolist() == [
        [3]
    ]


def test_mindrecord_rows_of_s_plus_one_train_on_all_s_targets(tmp_path):
    rows = np.random.default_rng(0).integers(0, 3, (6, 9), dtype=np.int32)
    (tmp_path / "records").mkdir()
    for number, part in enumerate((rows[:4], rows[4:])):
        writer = FileWriter(str(tmp_path / "records" / f"part{number}.mindrecord"))
        writer.add_schema({"input_ids": {"type": "int32", "shape": [-1]}})
        writer.write_raw_data([{"input_ids": row} for row in part])
        writer.commit()
    loader = {"train_dataset.data_loader": {"type": "MindDataset", "dataset_dir": "records"}}
    batch = whole_batch(tmp_path, [], [], None, **loader)
    assert (batch.input_ids == rows[:, :-1]).all() and (batch.labels == rows[:, 1:]).all()
    (tmp_path / "records" / "part1.mindrecord.db").unlink()
    with pytest.raises(InputError, match="part1.mindrecord.db"):
        whole_batch(tmp_path, [], [], 8, **loader)


def test_other_formats_and_dataset_methods_give_the_same_rows(tmp_path):
    import datasets

    records = [{"instruction": f"q{i}", "output": f"a{i}"} for i in range(4)]
    table = datasets.Dataset.from_list(records).rename_column("output", "answer")
    table.save_to_disk("saved")
    table.to_parquet("data.parquet")
    handlers = [
        {"type": "rename_column", "original_column_name": "answer", "new_column_name": "output"},
        {"type": "take", "n": 3},
        CHAT,
    ]
    expected = whole_batch(tmp_path, records[:3], [CHAT], 16)
    for keys in (
        {"load_func": "load_from_disk", "path": "saved"},
        {"path": "parquet", "data_files": "*.parquet", "cache_dir": "cache"},
    ):
        loader = {"train_dataset.data_loader": {"type": "HFDataLoader", "handler": handlers, **keys}}
        assert (whole_batch(tmp_path, [], [], 16, **loader).labels == expected.labels).all()


def test_dataset_methods_work_on_tokenised_samples_too(tmp_path):
    records = [{"instruction": "q", "output": str(number)} for number in range(300)]
    methods = [{"type": "select", "indices": [299, 3, 256]}, {"type": "skip", "n": 1}]
    batch = whole_batch(tmp_path, records, [CHAT, *methods], 16)
    assert [taught(batch, row) for row in range(len(batch.labels))] == ["3<|end|>", "256<|end|>"]


def test_worker_processes_keep_the_order(tmp_path):
    records = [{"instruction": "q", "output": str(number)} for number in range(2100)]
    batch = whole_batch(
        tmp_path,
        records,
        [CHAT],
        16,
        **{"train_dataset.python_multiprocessing": True, "train_dataset.num_parallel_workers": 64},
    )
    assert [taught(batch, row) for row in (0, 600, 2099)] == ["0<|end|>", "600<|end|>", "2099<|end|>"]


@pytest.mark.parametrize(
    ("records", "handlers", "message"),
    [
        (
            [{"instruction": "a", "output": "b"}, {"instruction": "a"}],
            [CHAT],
            r"data.jsonl, line 2, record 2: it needs 'instruction' and 'output'",
        ),
        ([{"messages": [{"role": "robot", "content": "a"}]}], [CHAT], "record 1: the role 'robot'"),
        ([{"instruction": "a", "output": "b"}], [], "record 1: it has no 'input_ids'"),
        (
            [{"input_ids": [1, 2]}, {"input_ids": [1, 260]}],
            [],
            "record 2: input_ids holds 260, outside the model's vocab_size",
        ),
        ([{"input_ids": [1, 2, 3], "loss_mask": [1, 0.5, 1]}], [], "record 1: loss_mask holds 0.5, which is not an"),
        ([], [CHAT], "train_dataset: it has no records"),
    ],
)
def test_bad_records_are_named(tmp_path, records, handlers, message):
    with pytest.raises(InputError, match=message):
        whole_batch(tmp_path, records, handlers, 16)


def test_a_broken_line_is_named_and_other_encodings_are_read(tmp_path):
    records = [{"instruction": "你好", "output": "2024-01-02"}]
    where = {"train_dataset.data_loader.data_files": "other.json"}
    (tmp_path / "other.json").write_text(json.dumps(records, ensure_ascii=False, indent=1), "utf-16", newline="\r\n")
    assert text(whole_batch(tmp_path, [], [CHAT], 32, **where)) == "<|user|>你好<|end|><|assistant|>2024-01-02<|end|>"
    (tmp_path / "other.json").write_text(f"{json.dumps(records[0])}\n\n{{oops\n")
    with pytest.raises(InputError, match="other.json, line 3: not valid JSON"):
        whole_batch(tmp_path, [], [CHAT], 32, **where)


def test_too_few_rows_for_a_batch_is_an_error(tmp_path):
    with pytest.raises(InputError, match="do not fill one global batch of 3"):
        ready_job(small_recipe(tmp_path, random_samples([4, 4]), {"runner_config.batch_size": 3}))


def test_the_sampler_visits_each_row_once_an_epoch_and_can_start_anywhere():
    sampler = Sampler(rows=10, global_batch=4, shuffle=True, seed=0, drop_remainder=False)
    first, second = (
        np.concatenate([sampler.indices(3 * epoch + step) for step in range(3)]).tolist() for epoch in (0, 1)
    )
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert Sampler(10, 4, True, 0, False).indices(4).tolist() == second[4:8]
    assert Sampler(10, 2, True, 0).indices(1).tolist() == first[2:4]
    assert Sampler(10, 4, True, 1).indices(0).tolist() != first[:4]
    assert Sampler(10, 4, repeat=3).steps_per_epoch == 6
