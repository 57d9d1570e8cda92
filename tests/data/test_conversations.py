"""Every form of record teaches what it says, and whatever is not taught is refused, counted or named."""

import json

import pytest
from chat_helpers import (
    BRACKETS,
    REWRITING,
    SIMPLE,
    assistant,
    call,
    chat_dataset,
    chat_recipe,
    chat_tokenizer,
    shown,
    taught,
    user,
)
from helpers import ready_job

from mindtrain.errors import InputError

PLAIN = {"messages": [user("Hi"), assistant("Yo")]}
FUNCTION = {"name": "rain", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": FUNCTION}
REWARD = {"model.arch.type": "LlamaRewardModel"}


@pytest.mark.parametrize(
    ("record", "form"),
    [
        ({"instruction": "Sum.", "input": "1 2", "output": 3}, "Alpaca"),
        ({" Instruction": "Sum.", "Context": "1 2", "RESPONSE": "3"}, "Dolly"),
        ({"prompt": "Sum.\n\n1 2", "completion": "3"}, "prompt and completion"),
        ({"prompt": [user("Sum.\n\n1 2")], "completion": [assistant("3")]}, "prompt and completion as messages"),
        ({"query": "Sum.", "input": "1 2", "context": "", "response": "3"}, "question and answer"),
        ({"input": "Sum.\n\n1 2", "output": "3"}, "input and output"),
        ({"messages": [user("Sum.\n\n1 2")], "output": "3"}, "OpenAI messages"),
        ({"messages": json.dumps([user("Sum.\n\n1 2"), assistant("3")]), "input": "1 2"}, "OpenAI messages"),
        ({"conversations": [{"From": "Human", "Value": "Sum.\n\n1 2"}, {"from": "gpt", "value": "3"}]}, "ShareGPT"),
    ],
)
def test_each_form_gives_the_same_row_and_is_named(record, form):
    assert shown([record], SIMPLE) == ["«user:Sum.1 2»«assistant:[[3»]]"]
    assert chat_dataset([record], SIMPLE).source.summary.forms == {form: 1}


def test_system_history_and_reasoning_stand_beside_an_instruction():
    record = {"system_prompt": "Terse.", "history": [["A?", "B."]], "question": "C?", "reasoning": "Hm", "answer": "D."}
    assert shown([record]) == ["«system:Terse.»«user:A?»«assistant:[[B.»]]«user:C?»«assistant:[[<think>Hm</think>D.»]]"]


@pytest.mark.parametrize(
    "turns",
    [
        [assistant(None, tool_calls=[call("rain", '{"day": 1}'), call("rain", {"day": 2})])],
        [{"role": "tool_call", "content": json.dumps({"name": "rain", "arguments": {"day": day}})} for day in (1, 2)],
        [{"from": "function_call", "value": json.dumps([{"name": "rain", "parameters": {"day": d}} for d in (1, 2)])}],
    ],
    ids=["OpenAI", "ms-swift", "LLaMA-Factory"],
)
@pytest.mark.parametrize("tools", [[TOOL], json.dumps([FUNCTION])])
def test_parallel_calls_are_one_answer_and_their_results_are_not_taught(turns, tools):
    results = [{"role": "tool", "content": {"mm": 0}}, {"role": "tool_response", "content": "9"}]
    calls = "".join(f'<call>{{"name": "rain", "arguments": {{"day": {day}}}}}</call>' for day in (1, 2))
    assert shown([{"tools": tools, "messages": [user("Wet?"), *turns, *results, assistant("Day 2.")]}]) == [
        f"«tools {json.dumps(TOOL)}»«user:Wet?»«assistant:[[<think></think>{calls}»]]"
        '«tool:{"mm": 0}»«tool:9»«assistant:[[<think></think>Day 2.»]]'
    ]


def test_a_template_that_takes_arguments_only_as_text_gets_them_so():
    calls = "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}"
    source = SIMPLE.replace("<|close|>", f"{calls}<|close|>")
    record = {"messages": [user("Wet?"), assistant("", tool_calls=[call("rain", {"in": "雨"})])]}
    assert taught([record], source) == [['rain{"in": "雨"}»']]


@pytest.mark.parametrize("template", ["chat", "alpaca"])
@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss": False}, {"weight": "0.0"}])
def test_an_answer_with_no_weight_is_seen_but_not_taught(template, mark):
    record = {"messages": [user("A?", weight=0), assistant("Wrong", **mark), user("B?"), assistant("Right", weight=1)]}
    (row,), ((answer,),) = shown([record], SIMPLE, template), taught([record], SIMPLE, template)
    assert "Wrong" in row and "Right" in answer


def test_options_come_from_the_recipe_and_a_record_overrides_them():
    records = [PLAIN, PLAIN | {"chat_template_kwargs": {"enable_thinking": True}}]
    keys = {"conversations.chat_template_kwargs": {"enable_thinking": False}}
    assert taught(records, keys=keys) == [["Yo»"], ["<think></think>Yo»"]]
    with pytest.raises(InputError, match="chat_template_kwargs.thinking_mode: the chat template has no such option"):
        shown(records, keys={"conversations.chat_template_kwargs": {"thinking_mode": False}})


def test_every_field_that_is_not_used_is_named(caplog):
    extra = {"source": "web", "empty": "", "chat_template_kwargs": {"effort": "low"}, "label": "maths"}
    record = {"messages": [user("Hi", name="Al"), assistant("Yo")], **extra}
    assert chat_dataset([record]).source.summary.unused_fields == {"source": 1, "label": 1, "effort": 1, "name": 1}
    assert "these fields are not used: 'source', 'label', 'effort', 'name'" in caplog.text
    assert shown([record], SIMPLE.replace("m.role", "m.name or m.role"))[0].startswith("«Al:Hi")


LOSSES = {
    "second label": (PLAIN | {"label": "maths", "kto_tag": False}, REWRITING, "chat", "their 'kto_tag' is false"),
    "record's weight": (PLAIN | {"weight": 0}, REWRITING, "chat", "their 'weight' is 0"),
    "answer's label": ({"messages": [user("Hi"), assistant("No", label=False)]}, REWRITING, "chat", "a weight of 0"),
    "label": (PLAIN | {"label": False}, REWRITING, "chat", "their 'label' is false"),
    "kto_tag": (PLAIN | {"kto_tag": "FALSE"}, REWRITING, "alpaca", "their 'kto_tag' is false"),
    "weights": ({"messages": [user("Hi"), assistant("Yo", weight=0)]}, REWRITING, "chat", "a weight of 0"),
    "tools": (PLAIN | {"tools": [TOOL]}, SIMPLE, "chat", "leaves out tools"),
    "calls": ({"messages": [user("Hi"), assistant("Yo", tool_calls=[call("f", {})])]}, SIMPLE, "chat", "tool calls"),
    "documents": (PLAIN | {"documents": [{"text": "a"}]}, SIMPLE, "chat", "leaves out documents"),
    "reasoning": ({"messages": [user("Hi"), assistant("Yo", thinking="Hm")]}, SIMPLE, "chat", "leaves out reasoning"),
    "earlier reasoning": (
        {"messages": [user("Hi"), assistant("Yo", thinking="Hm"), *PLAIN["messages"]]},
        *(SIMPLE, "chat", "leaves out reasoning"),
    ),
    "inline reasoning": (
        {"messages": [user("Hi"), assistant("<think>Hm</think>Yo")]},
        *(SIMPLE.replace("m.content", "m.content.split('</think>')[-1]"), "chat", "leaves out reasoning"),
    ),
    "system": (
        PLAIN | {"system": "Terse."},
        *(SIMPLE.replace("in messages", "in messages if m.role != 'system'"), "chat", "leaves out system turns"),
    ),
    "alpaca tools": (PLAIN | {"tools": [TOOL]}, REWRITING, "alpaca", "no place for tools"),
    "alpaca reasoning": ({"prompt": "Hi", "reasoning": "Hm", "output": "Yo"}, REWRITING, "alpaca", "for reasoning"),
    "no room": ({"messages": [user("Hi" * 400), assistant("Yo")]}, REWRITING, "chat", "no room for an answer"),
}


@pytest.mark.parametrize(("record", "source", "template", "reason"), LOSSES.values(), ids=LOSSES)
def test_a_record_that_would_be_taught_wrongly_is_dropped_and_many_are_refused(
    record, source, template, reason, caplog
):
    assert len(shown([PLAIN] * 9 + [record], source, template)) == 9
    assert "dropped 1 of 10 records" in caplog.text and reason in caplog.text
    records = [PLAIN] * 8 + [record]
    with pytest.raises(InputError, match=f"1 of its 9 .*{reason}.*line 9.*train_dataset.max_dropped_share"):
        shown(records, source, template)
    assert len(shown(records, source, template, {"train_dataset.max_dropped_share": 0.2})) == 8


def test_reasoning_that_a_template_drops_from_earlier_answers_is_counted(caplog):
    turns = [user("A?"), assistant("B", reasoning_content="old"), user("C?"), assistant("D", reasoning_content="new")]
    assert taught([{"messages": turns}]) == [["B»", "<think>new</think>D»"]]
    assert "in 1 of 1 records, the chat template leaves out the reasoning of earlier answers" in caplog.text


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (PLAIN | {"images": ["a.png"]}, "its 'images' names a picture, which the model cannot see"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "a"}}]), assistant("Yo")]}, "cannot see"),
        (PLAIN | {"audios": ["a.wav"]}, "its 'audios' names media"),
        ({"messages": [user("Hi"), assistant("Yo", label="No")]}, "a turn's 'label' should be 0 or 1"),
        (PLAIN | {"label": "No"}, "its 'label' is No, which may mark a bad answer"),
        ({"instruction": "Be brief.", "question": "2+2?", "answer": "4"}, "its 'instruction' and its 'question' ask"),
        ({"instruction": "A tree?", "output": None}, "its 'output' is empty"),
        (PLAIN | {"label": 0}, "its 'label' is 0, which may mark a bad answer or name a class"),
        (PLAIN | {"context": "The gate is green."}, "its 'context' has no place in its messages"),
        ({"instruction": "A", "input": "b", "context": "c", "output": "d"}, "different texts in 'input' and 'context'"),
        ({"messages": [user("Hi"), assistant("Yo", weight=0.5)]}, "'weight' should be 0 or 1, not 0.5"),
        ({"messages": [user("Hi", loss=True), assistant("Yo")]}, "only the assistant's turns are taught"),
        ({"messages": [user("Hi"), assistant("", tool_calls=[call("f", "{a")])]}, "'arguments' should be JSON"),
        ({"messages": [user("Hi"), assistant("", tool_calls=[{"name": "f", "input": {}}])]}, "its 'arguments' alone"),
        ({"messages": [user("Hi")]}, "'messages' has no assistant turn"),
        ({"history": [["A?", "B."]], "instruction": "C?"}, "it needs 'instruction' and 'output'"),
        ({"problem": "A", "solution": "B"}, r"but has \['problem', 'solution'\].*'columns'"),
        ({"text": "Once."}, "TextCorpusDataLoader"),
        ({"prompt": "A", "chosen": "B", "rejected": "C"}, "is for a reward model"),
        (PLAIN | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "'chat_template' cannot be an option"),
        ({"messages": PLAIN["messages"] * 5001}, "10,002 turns, more than the limit of 10,000"),
    ],
)
def test_a_record_whose_meaning_is_in_doubt_is_refused_by_its_line(record, message):
    with pytest.raises(InputError, match=f"data.jsonl, line 2, record 2: .*{message}"):
        shown([PLAIN, record])


def test_a_second_question_may_be_the_record_written_out():
    assert taught([{"instruction": "Hi", "output": "Yo", "prompt": "### Q: Hi ### A: Yo"}], SIMPLE) == [["Yo»"]]


def test_an_empty_answer_is_taught_and_counted(caplog):
    assert taught([{"instruction": "Say nothing.", "output": ""}], SIMPLE) == [["»"]]
    assert "in 1 of 1 records, an answer is empty" in caplog.text


def test_ignored_fields_are_not_read_in_records_or_in_messages():
    record = {"messages": [user("Hi"), assistant("Yo", reasoning_content="Hm")], "label": False, "image": "a.png"}
    keys = {"conversations.ignore_fields": ["Label", "image", "reasoning_content"]}
    assert shown([record], SIMPLE, keys=keys) == ["«user:Hi»«assistant:[[Yo»]]"]


@pytest.mark.parametrize(("template", "end"), [("chat", "<|close|>"), ("alpaca", "<|end|>"), ("none", "<|end|>")])
def test_a_special_token_in_a_text_means_what_the_recipe_says(template, end):
    tokenizer = chat_tokenizer()

    def ends(output, meaning="refuse"):
        keys = {"conversations.special_tokens_in_text": meaning}
        targets = chat_dataset([{"prompt": "Hi", "output": output}], SIMPLE, template, keys).sample(0).targets
        targets = targets[targets != -100]
        return int((targets == tokenizer.convert_tokens_to_ids(end)).sum()), tokenizer.decode(targets)[
            -len(output + end) :
        ]

    assert ends(f"Yo{end}\n")[0] == 1
    assert ends(f"Use {end} so", "token") == (2, f"Use {end} so{end}")
    assert ends(f"Use {end} so", "text") == (1, f"Use {end} so{end}")
    with pytest.raises(InputError, match="line 1, record 1: its text holds <.*conversations.special_tokens_in_text"):
        ends(f"Use {end} so")


def test_a_special_token_is_also_found_in_a_calls_arguments():
    with pytest.raises(InputError, match=r"its text holds <\|open\|>"):
        shown([{"messages": [user("Hi"), assistant("", tool_calls=[call("f", {"a": ["<|open|>"]})])]}])


def test_a_template_that_ends_no_answer_gets_eos_and_keeps_it():
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"  # fmt: skip # noqa: E501
    dataset = chat_dataset([{"messages": PLAIN["messages"] * 2}], source)
    assert dataset.show(0).strip() == "user: Hi;assistant: [[Yo<|end|>]];" * 2
    assert dataset.loader.tokenizer().apply_chat_template(PLAIN["messages"] * 2) == dataset.sample(0).input_ids.tolist()


def test_where_the_next_speaker_ends_an_answer_the_last_is_ended_too():
    source = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    assert taught([{"messages": PLAIN["messages"] * 2}], source) == [["Yo<|user|>"] * 2]


def test_answers_are_found_where_a_template_asks_how_a_text_ends():
    source = SIMPLE.replace("m.role", "'result' if m.content.endswith('</r>') else m.role")
    record = {"messages": [assistant("Hello"), user("<r>1</r>"), assistant("One"), assistant("Two")]}
    assert shown([record], source) == ["«assistant:[[Hello»]]«result:<r>1</r>»«assistant:[[One»]]«assistant:[[Two»]]"]


def test_a_template_is_told_one_date_whatever_the_day():
    source = "{{ date_string or strftime_now('%d %b %Y') }}" + SIMPLE
    assert shown([PLAIN], source)[0].startswith("26 Jul 2024«")
    assert shown([PLAIN], source, keys={"conversations.template_date": "2031-02-03"})[0].startswith("03 Feb 2031«")
    keys = {"conversations.chat_template_kwargs.date_string": "Monday's eve"}
    assert shown([PLAIN], source, keys=keys)[0].startswith("Monday's eve«")


def test_a_template_runs_in_the_sandbox():
    with pytest.raises(InputError, match="unsafe|ends no answer"):
        shown([PLAIN], "{{ messages.append(messages[0]) }}" + SIMPLE)


def test_with_no_template_a_completion_follows_its_prompt():
    assert shown([{"prompt": "The sky is", "completion": " blue."}], template="none") == ["The sky is[[ blue.<|end|>]]"]


def test_lengths_and_the_supervised_share_are_counted_by_hand():
    records = [{"prompt": "p" * 4, "completion": "c" * size} for size in (1, 3, 5, 20)]
    summary = chat_dataset(records, template="none", keys={"model.model_config.seq_length": 12}).source.summary
    assert summary.percentiles() == {"p50": 8, "p90": 25, "p99": 25, "p100": 25} and summary.cut == 1
    assert (summary.targets, summary.tokens) == (2 + 4 + 6 + 9, 6 + 8 + 10 + 12)


ASKED = [user("A tree?")]
ELM, TIN = assistant("Elm."), assistant("Tin.")


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "A tree?", "pos_resp": "Elm.", "neg_resp": "Tin."},
        {"Instruction": "A tree?", "input": "", "Chosen": "Elm.", "Rejected": "Tin."},
        {"prompt": ASKED, "chosen": [ELM], "rejected": [TIN]},
        {"chosen": [*ASKED, ELM], "rejected": [*ASKED, TIN]},
        {"prompt": "A tree?", "messages": [*ASKED, ELM], "chosen": [*ASKED, ELM], "rejected": [*ASKED, TIN]},
        {"conversations": ASKED, "chosen": {"from": "gpt", "value": "Elm."}, "rejected": TIN},
        {"messages": [*ASKED, ELM], "rejected_response": "Tin."},
        {"messages": [*ASKED, ELM], "rejected_messages": [*ASKED, TIN]},
        {"query": "A tree?", "response": "Elm.", "rejected_response": "Tin."},
        {"chosen": "\n\nHuman: A tree?\n\nAssistant: Elm.", "rejected": "\n\nHuman: A tree?\n\nAssistant: Tin."},
        {"chosen": "A tree? Elm.", "rejected": "A tree? Tin."},
    ],
)  # fmt: skip
def test_each_preference_form_gives_the_same_pair(record):
    worded = "根据以下问题，写一个合适的回答。### 问题：A tree?### 回答："
    (pair,) = shown([record], template=None, keys=REWARD)
    assert [side.split(maxsplit=1)[1] for side in pair.splitlines()] == [f"{worded}[[Elm.]]", f"{worded}[[Tin.]]"]


@pytest.mark.parametrize(
    "record",
    [
        {"system": "Terse.", "history": [["Hi", "Yo"]], "prompt": "A tree?", "chosen": "Elm.", "rejected": "Tin."},
        {
            "system": "Terse.",
            "chosen": "Human: Hi\n\nAssistant: Yo\n\nHuman: A tree?\n\nAssistant: Elm.",
            "rejected": "Human: Hi\n\nAssistant: Yo\n\nHuman: A tree?\n\nAssistant: Tin.",
        },
    ],
)
@pytest.mark.parametrize(("source", "template"), [(BRACKETS, "chat"), (SIMPLE, None), (SIMPLE, "alpaca")])
def test_a_pairs_context_is_kept_and_its_tokenizer_words_it_as_it_was_trained(record, source, template):
    dataset = chat_dataset([record], source, template, REWARD)
    pair, asked = dataset.pair(0), [{"role": "system", "content": "Terse."}, *PLAIN["messages"], *ASKED]
    for ids, length, answer in zip(pair.input_ids, pair.lengths, (ELM, TIN)):
        assert ids[:length].tolist() == dataset.loader.tokenizer().apply_chat_template([*asked, answer])
    assert dataset.loader.tokenizer().decode(pair.input_ids[0, pair.compared]).startswith("Elm.")


def test_a_pair_with_no_weight_is_dropped(caplog):
    pair = {"prompt": "A tree?", "chosen": "Elm.", "rejected": "Tin."}
    assert len(chat_dataset([*[pair] * 9, pair | {"weight": 0}], template=None, keys=REWARD)) == 9
    assert "dropped 1 of 10 records, because their 'weight' is 0" in caplog.text


def test_an_hh_answer_may_hold_the_word_that_opens_one():
    start = "\n\nHuman: A tree?\n\nAssistant: "
    (pair,) = shown([{"chosen": f"{start}Elm.", "rejected": f"{start}X\n\nAssistant: Y"}], template=None, keys=REWARD)
    assert pair.endswith("A tree?### 回答：[[XAssistant: Y]]")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"problem": "A tree?", "chosen": "It is elm.", "rejected": "It is tin."}, "it needs 'prompt'.*'columns'"),
        ({"chosen": [*ASKED, ELM], "rejected": [user("A metal?"), TIN]}, "the same up to an answer"),
        ({"prompt": "A fish?", "chosen": [*ASKED, ELM], "rejected": [*ASKED, TIN]}, "do not hold its prompt"),
        ({"prompt": "A tree?", "chosen": "Elm.", "rejected": "Tin.", "images": ["a.png"]}, "cannot see"),
    ],
)
def test_a_doubtful_pair_is_refused(record, message):
    with pytest.raises(InputError, match=f"line 1, record 1: .*{message}"):
        ready_job(chat_recipe([record], template=None, keys=REWARD))
