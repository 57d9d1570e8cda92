"""Random conversations, written in random forms, give transformers' ids and transformers' mask."""

import functools
import json

import pytest
import tokenizers
import transformers
from chat_helpers import BRACKETS, REWRITING, assistant, call, user
from hypothesis import given, settings
from hypothesis import strategies as st

from mindtrain.config.conversations import ConversationKeys
from mindtrain.data.conversations.reading import Reader
from mindtrain.data.fields import Dropped
from mindtrain.data.templates.chat import ChatTemplate
from mindtrain.data.templates.renderer import Renderer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = ["rewriting", "brackets", pytest.param("smollm2", marks=pytest.mark.slow)]
# Among these are the templates' own words, which a search for a header or an answer would trip over.
WORDS = [
    "assistant",
    "assistant:",
    "user",
    " [/ASK]",
    "<",
    "<call>",
    "{",
    '"',
    "\\",
    " ",
    "\n",
    "a",
    "the",
    "熊猫",
    "🙂",
]
texts = st.lists(st.sampled_from(WORDS), max_size=5).map("".join)
filled = texts.map(lambda text: f"{text}x") | texts.map(lambda text: f"x{text}")
arguments = st.dictionaries(st.sampled_from(["city", "n"]), texts | st.integers(0, 9) | st.none() | st.booleans())
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}


@st.composite
def conversations(draw, is_rich):
    def sometimes(**fields):
        return {name: draw(values) for name, values in fields.items() if is_rich and draw(st.booleans())}

    def answer(content, **more):
        weight = {"weight": draw(st.sampled_from([0, 1]))} if draw(st.integers(0, 3)) == 0 else {}
        return assistant(content, **sometimes(reasoning_content=filled), **weight, **more)

    messages = [{"role": "system", "content": draw(filled)}] * draw(st.booleans())
    for _ in range(draw(st.integers(1, 3))):
        messages.append(user(draw(texts)))
        for _ in range(draw(st.integers(0, 2)) * is_rich):
            ids = [sometimes(id=st.sampled_from(["c1", "c2"])) for _ in range(draw(st.integers(1, 3)))]
            messages.append(answer(draw(texts), tool_calls=[call("look", draw(arguments), **each) for each in ids]))
            links = [{"tool_call_id": each["id"]} if each else {} for each in ids]
            messages += [{"role": "tool", "content": draw(texts), **link} for link in links]
        messages.append(answer(draw(texts)))
    options = st.fixed_dictionaries({"enable_thinking": st.booleans()})
    return {"messages": messages, **sometimes(tools=st.just([TOOL]), chat_template_kwargs=options)}


def respelt(draw, record):
    """Write the same conversation as another tool might."""
    is_sharegpt, turns = draw(st.booleans()), []
    for message in map(dict, record["messages"]):
        role, content, calls = message.pop("role"), message.pop("content"), message.pop("tool_calls", [])
        if "weight" in message and draw(st.booleans()):
            message["loss"] = bool(message.pop("weight"))
        if draw(st.booleans()):
            calls = [each | call("look", json.dumps(each["function"]["arguments"])) for each in calls]
        if is_sharegpt:
            speaker = {"user": "human", "assistant": "gpt", "tool": "observation"}.get(role, role)
            turns += [{"from": speaker, "value": content, **message}] * bool(content or not calls)
            own = {key: value for key, value in message.items() if not content or key in ("weight", "loss")}
            turns += [{"from": "function_call", "value": json.dumps(calls), **own}] * bool(calls)
            continue
        if draw(st.booleans()):
            content = [{"type": "text", "text": content[:1]}, {"type": "text", "text": content[1:]}]
        elif calls and not content and draw(st.booleans()):
            content = None
        turns.append({"role": role, "content": content, "tool_calls": calls or None, **message})
    rest = {name: json.dumps(value) if draw(st.booleans()) else value for name, value in record.items()}
    del rest["messages"]
    if record["messages"][0]["role"] == "system" and draw(st.booleans()):
        rest["system"], turns = record["messages"][0]["content"], turns[1:]
    return {"conversations" if is_sharegpt else "messages": turns, **rest}


@functools.cache
def tokenizer_and_renderer(name):
    if name == "smollm2":
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    else:
        # One is byte-level. The other is SentencePiece-like, and joins a space to the word after it.
        kind = tokenizers.ByteLevelBPETokenizer if name == "rewriting" else tokenizers.SentencePieceBPETokenizer
        backend, ascii_text = kind(), "".join(map(chr, range(32, 127)))
        corpus = [ascii_text, *[" ".join(WORDS), "".join(WORDS)] * 5]
        backend.train_from_iterator(corpus, 400, special_tokens=["<unk>", "<|open|>", "<|close|>"], show_progress=False)
        template = REWRITING if name == "rewriting" else BRACKETS
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()), chat_template=template
        )
    return tokenizer, Renderer(ChatTemplate(tokenizer, "handler", ConversationKeys()), "refuse", None)


def by_transformers(name, record, prompts=False):
    """Return the ids, and for each answer the places of its tokens."""
    tokenizer, _ = tokenizer_and_renderer(name)
    key = "thinking" if name == "brackets" else "reasoning_content"
    messages = [each | {key: each.get("reasoning_content", "")} for each in record["messages"]]
    options = {"tools": record.get("tools"), **record.get("chat_template_kwargs", {})}
    if prompts:
        return tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, **options)
    if name != "smollm2":
        asked = {"return_dict": True, "return_assistant_tokens_mask": True}
        encoded = tokenizer.apply_chat_template(messages, **asked, **options)
        mask = [0, *encoded["assistant_masks"], 0]
        edges = [place for place in range(len(mask) - 1) if mask[place] != mask[place + 1]]
        return encoded["input_ids"], list(map(range, edges[::2], edges[1::2]))
    # SmolLM2's template never rewrites a turn, so each answer lies between two shorter conversations.
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    offsets, answers = tokenizer(text, return_offsets_mapping=True)["offset_mapping"], []
    for index in (index for index, each in enumerate(messages) if each["role"] == "assistant"):
        first = len(tokenizer.apply_chat_template(messages[:index], tokenize=False, add_generation_prompt=True))
        stop = len(tokenizer.apply_chat_template(messages[: index + 1], tokenize=False).rstrip("\n"))
        answers.append([place for place, (begin, end) in enumerate(offsets) if end > first and begin < stop])
    return tokenizer.apply_chat_template(messages), answers


@pytest.mark.parametrize("name", TEMPLATES)
def test_plain_conversations_are_written_in_one_run_of_the_template(name):
    renderer = tokenizer_and_renderer(name)[1]
    plain, special = (
        Reader().training_example({"messages": [user("A"), assistant(text)]})[0] for text in ("B", "B</think>C")
    )
    assert renderer.write_plain([plain, special, plain]) == [renderer.write(plain), None, renderer.write(plain)]


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_ids_and_mask_are_those_of_transformers(name, data):
    record = data.draw(conversations(is_rich=name != "smollm2" or data.draw(st.booleans())))
    written, renderer = respelt(data.draw, record), tokenizer_and_renderer(name)[1]
    answers = [each for each in record["messages"] if each["role"] == "assistant"]
    is_beyond_smollm2 = "tools" in record or any({"tool_calls", "reasoning_content"} & set(each) for each in answers)
    if not any(each.get("weight", 1) for each in answers) or (name == "smollm2" and is_beyond_smollm2):
        with pytest.raises(Dropped):
            renderer.render(Reader().training_example(written).conversation)
        return
    ids, spans, _ = renderer.render(conversation := Reader().training_example(written).conversation)
    assert renderer.write_plain([conversation])[0] in (None, renderer.write(conversation))
    expected_ids, places = by_transformers(name, record)
    assert ids == expected_ids
    expected = [list(own) for own, each in zip(places, answers, strict=True) if each.get("weight", 1)]
    assert [list(range(*span)) for span in spans] == expected
    prompt = renderer.render(Reader().prompt(written).conversation, prompts=True)
    assert prompt.ids == by_transformers(name, record, prompts=True)
