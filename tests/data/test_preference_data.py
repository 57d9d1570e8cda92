"""Preference pairs for alignment and for reward models: what is labelled, packed, cut, dropped and refused."""

import numpy as np
import pytest
from chat_helpers import SIMPLE, assistant, chat_recipe, chat_tokenizer, short, shown, taught, user
from helpers import FAMILIES, GPT_FAMILIES, MORE_FAMILIES, ready_job, small_recipe, torch_model, write_records

from mindtrain.cli import main
from mindtrain.config.recipe import with_overrides
from mindtrain.data.causal import FILLER
from mindtrain.data.pairs.scored import pad_apart_from
from mindtrain.errors import InputError
from mindtrain.generation.questions import read_questions
from mindtrain.rows import IGNORED

DPO, REWARD, TRAIN = {"task.type": "dpo"}, {"task.type": "reward"}, "train_dataset"
PAIR = {"prompt": "Q", "chosen": "Yes.", "rejected": "No."}
REWARD_CLASS = {"model.arch.type": "LlamaRewardModel"}
PACKING = {"type": "PackingHandler"}


def tokenised(chosen, rejected):
    return {"prompt_input_ids": [5], "chosen_input_ids": [6] * chosen, "rejected_input_ids": [7] * rejected}


def dataset_of(records, keys=None, handlers=()):
    return ready_job(small_recipe(".", records, DPO | (keys or {}), handlers)).datasets[TRAIN]


@pytest.mark.parametrize(
    "record",
    [
        PAIR,
        {"instruction": "Q", "chosen": "Yes.", "rejected": "No."},
        {"prompt": [user("Q")], "chosen": [assistant("Yes.")], "rejected": [assistant("No.")]},
        {"chosen": [user("Q"), assistant("Yes.")], "rejected": [user("Q"), assistant("No.")]},
        {"messages": [user("Q"), assistant("Yes.")], "rejected_response": "No."},
        {"chosen": "\n\nHuman: Q\n\nAssistant: Yes.", "rejected": "\n\nHuman: Q\n\nAssistant: No."},
    ],
)
def test_every_form_labels_each_answer_with_its_end_token(record):
    (row,) = shown([record], SIMPLE, keys=DPO)
    assert row.split() == ["chosen:", "«user:Q»«assistant:[[Yes.»]]", "rejected:", "«user:Q»«assistant:[[No.»]]"]


def test_earlier_answers_are_context_and_the_default_template_is_the_handlers():
    assert taught([PAIR | {"history": [["A", "B"]]}], SIMPLE, keys=DPO) == [["Yes.»", "No.»"]]
    alone = taught([{"prompt": "Q", "completion": "Yes."}], template="alpaca")
    assert taught([PAIR], template="alpaca", keys=DPO)[0][:1] == alone[0]


@pytest.mark.parametrize("source", [SIMPLE, "{% for m in messages %}<|open|>{{ m.content }}{% endfor %}"])
def test_a_reward_model_reads_just_what_transformers_makes_of_the_chat_template(source):
    """The second template ends an answer only by opening the next turn, as GLM's does."""
    dataset = ready_job(chat_recipe([PAIR], source, None, REWARD)).datasets[TRAIN]
    for sequence, answer in zip(dataset.sequences(0), ("Yes.", "No."), strict=True):
        expected = chat_tokenizer(source).apply_chat_template([user("Q"), assistant(answer)], return_dict=False)
        assert sequence.input_ids.tolist() == expected


def test_the_reward_model_types_keep_mindrlhfs_wording_even_with_the_task_named():
    for keys in (REWARD_CLASS | REWARD, {"task.type": "mindrlhf_reward"}):
        job = ready_job(chat_recipe([PAIR], SIMPLE, None, keys))
        assert "### 问题" in job.datasets[TRAIN].show(0) and "token_weights" in job.task.columns


@pytest.mark.parametrize(
    ("keys", "drops"),
    [
        (REWARD_CLASS, True),
        (REWARD_CLASS | REWARD, True),
        (REWARD_CLASS | {"task.disable_dropout": True}, False),
        (REWARD_CLASS | {"task.disable_dropout": False}, True),
        ({"task.type": "mindrlhf_reward"}, True),
        ({"task.type": "mindrlhf_reward", "task.disable_dropout": True}, False),
        (REWARD, False),
    ],
)
def test_mindrlhfs_loss_keeps_dropout_unless_told_not_to(keys, drops):
    job = ready_job(chat_recipe([PAIR], SIMPLE, None, keys))
    network, rows = job.meta_model, np.arange(1)
    sent = dict(zip(network.columns, network.inputs(job.datasets[TRAIN].batch(rows, rows, step=1))))
    assert sent["seeds"].any() == drops


@pytest.mark.parametrize("strategy", ["pack", "best_fit"])
def test_packing_keeps_each_pair_whole_and_weighs_it_once(strategy):
    sizes = [(1, 2), (5, 4), (2, 1), (1, 1), (7, 7), (3, 2), (1, 3)]
    dataset = dataset_of([tokenised(*two) for two in sizes], handlers=[PACKING | {"pack_strategy": strategy}])
    rows = np.arange(len(dataset))
    batch = dataset.batch([*rows, FILLER], rows)
    is_real = batch.pair_weights.reshape(-1, 2)[:, 0] > 0
    assert sorted(map(tuple, batch.answer_lengths.reshape(-1, 2)[is_real])) == sorted(sizes)
    assert len(dataset) == 4 and dataset.count(rows) == (7, sum(map(sum, sizes)) + 14)
    np.testing.assert_allclose(batch.pair_weights.reshape(-1, 2)[is_real], 1 / 7)
    is_labelled = batch.labels != IGNORED
    assert (batch.labels[is_labelled] == 6 + batch.sequence_numbers[is_labelled] % 2).all()
    assert (batch.sequence_numbers >= 0).sum(1).tolist() == batch.lengths.ravel().tolist()


def test_a_long_row_takes_no_more_short_pairs_than_it_has_places_for():
    dataset = dataset_of([tokenised(1, 1)] * 300, {"model.model_config.seq_length": 2048}, [PACKING])
    assert [dataset.count(np.array([row]))[0] for row in range(len(dataset))] == [256, 44]


def test_without_packing_each_side_has_a_row_and_is_cut_by_itself(caplog):
    late = {"chosen_input_ids": [5] * 18 + [6], "rejected_input_ids": [5] * 18 + [7]}
    dataset = dataset_of([tokenised(30, 3), late], {f"{TRAIN}.max_dropped_share": 0.5})
    batch = dataset.batch([0], np.arange(1))
    assert batch.lengths.ravel().tolist() == [16, 4] and batch.answer_lengths.ravel().tolist() == [16, 3]
    assert "dropped 1 of 2" in caplog.text and "cut 1 of 2" in caplog.text


def test_tokenised_answers_come_from_labels_or_else_from_the_first_difference():
    ids = {"chosen_input_ids": [4, 5, 6, 2], "rejected_input_ids": [4, 5, 2]}
    labels = {"chosen_labels": [-100, 5, 6, 2], "rejected_labels": [-100, 5, 2]}
    batch = dataset_of([ids, ids | labels]).batch([0, 1], np.arange(2))
    assert [row[row != IGNORED].tolist() for row in batch.labels] == [[6, 2], [2], [5, 6, 2], [5, 2]]


@pytest.mark.parametrize("task", [DPO, REWARD])
def test_tokenised_pairs_need_no_chat_template(task):
    chat_tokenizer(None, "tokenizer")
    dataset = dataset_of([tokenised(1, 2)], task | {f"{TRAIN}.tokenizer": {"pretrained_model_dir": "tokenizer"}})
    assert dataset.loader.tokenizer().chat_template is None and "chosen:" in dataset.show(0)


def test_a_mixture_takes_the_mean_over_all_the_pairs_of_a_step():
    def member(name, records):
        return {"data_loader": {"data_files": write_records(name, records)}}

    mix = [member("a.jsonl", [tokenised(1, 1)] * 3), member("b.jsonl", [tokenised(6, 6)])]
    batch = dataset_of([], {f"{TRAIN}.mix": mix, f"{TRAIN}.data_loader.data_files": None}, [PACKING]).batch(
        [0, 1], np.arange(2)
    )
    np.testing.assert_allclose(batch.pair_weights[batch.pair_weights > 0], [1 / 4] * 8)


def test_generated_answers_are_compared_with_the_chosen_ones():
    recipe = chat_recipe([PAIR], SIMPLE, keys=DPO)
    recipe = with_overrides(
        recipe, {"eval_dataset": recipe.train_dataset.model_dump(), "metric": {"type": "EmF1Metric"}}
    )
    questions = read_questions(ready_job(recipe))
    assert questions.references == ["Yes."]
    assert short(questions.request.prompts[0].shown["prompt"]) == "«user:Q»«assistant:"


@pytest.mark.parametrize(
    "record, message",
    [
        (
            {"instruction": "Q", "output": "A"},
            "record 1: it needs 'prompt' with 'chosen' and 'rejected'.*HH-RLHF.*ms-swift",
        ),
        (PAIR | {"rejected": None}, "record 1: it needs 'prompt' with 'chosen' and 'rejected'"),
        (PAIR | {"rejected": "Yes."}, "their answers do not differ"),
        (PAIR | {"prompt": "Q" * 700}, "leave no room for an answer"),
    ],
)
def test_text_that_is_no_usable_pair_is_refused(record, message):
    with pytest.raises(InputError, match=message):
        ready_job(chat_recipe([record], SIMPLE, keys=DPO))


@pytest.mark.parametrize(
    "record, handlers, message",
    [
        (tokenised(9, 9), [PACKING], "two sides together are longer than .*seq_length, 16"),
        (tokenised(1, 1), [PACKING | {"pack_strategy": "truncate"}], "truncate would part pairs"),
        ({"input_ids": [4, 5], "labels": [4, 5]}, [PACKING], "record 1: .*no tokenised pair"),
        (tokenised(1, 1) | {"chosen_input_ids": [999]}, [], "record 1: it holds the token 999"),
        ({"chosen_input_ids": [4, 5, 6, 7], "rejected_input_ids": [4, 0, 0, 0]}, [], "seems to be padded with 0"),
        (tokenised(1, 1) | {"chosen_labels": [6, -100]}, [], "record 1: chosen_labels must repeat"),
    ],
)
def test_tokens_that_are_no_usable_pair_are_refused(record, handlers, message):
    with pytest.raises(InputError, match=message):
        dataset_of([record], handlers=handlers)


def test_training_and_evaluation_must_pack_alike():
    unpacked = small_recipe(".", [tokenised(1, 1)]).train_dataset.model_dump()
    with pytest.raises(InputError, match="Put PackingHandler in every dataset"):
        dataset_of([tokenised(1, 1)], {"eval_dataset": unpacked}, [PACKING])


def test_pairs_prepared_in_mindrlhfs_wording_train_a_reward_model_but_not_a_language_model():
    words = ["--output", "pairs", "--tokenizer", "ByteTokenizer", "--seq_length", "136"]
    assert main(["prepare", "pairs", write_records("pairs.jsonl", [PAIR] * 16), *words]) == 0
    plain = {"model.arch.type": "BloomForCausalLM", f"{TRAIN}.data_loader.dataset_dir": "pairs", "do_eval": False}
    dataset = ready_job("bloom/tiny", plain | REWARD).datasets[TRAIN]
    assert dataset.pair_count == 16 and dataset.loader.tokenizer().init_kwargs["taught_with"]["template"] == "reward"
    with pytest.raises(InputError, match="worded these for a reward model"):
        ready_job("bloom/tiny", plain | DPO)


@pytest.mark.parametrize("family", [*FAMILIES, *MORE_FAMILIES, *GPT_FAMILIES])
def test_every_family_takes_packed_pairs(family):
    torch_model(family, "model")
    assert dataset_of([tokenised(1, 2)] * 2, handlers=[PACKING]).shape.max_documents == 5


def test_a_tokenizer_keeps_its_pad_token_unless_texts_end_with_it():
    tokenizer = chat_tokenizer(SIMPLE)
    tokenizer.pad_token = "<|open|>"
    own, close = tokenizer.pad_token_id, tokenizer.convert_tokens_to_ids("<|close|>")
    pad_apart_from(tokenizer, {close})
    assert tokenizer.pad_token_id == own
    pad_apart_from(tokenizer, set(tokenizer.added_tokens_decoder))
    assert tokenizer.pad_token_id is None
