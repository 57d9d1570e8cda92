"""`predict_data`, read and tokenised. Each entry is a prompt, or a file of them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindtrain.data.fields import BadRecord
from mindtrain.data.pairs.records import answers_of, encode_answer, text_field
from mindtrain.data.record_files import numbered_records, place
from mindtrain.data.source import Record
from mindtrain.data.templates import AlpacaTemplate, ChatTemplate
from mindtrain.errors import InputError, MissingInput
from mindtrain.text_files import open_text

_FILE_NAME = re.compile(r"\S*\.(txt|jsonl?|csv|tsv|parquet)(\.gz)?", re.IGNORECASE)
_PICTURE_NAME = re.compile(r"\S*\.(png|jpe?g|webp|bmp|gif|tiff?)", re.IGNORECASE)
_LONGEST_PATH = 1000

Encoded = Iterator[tuple[dict[str, Any], list[int]]]
"""For each prompt in a record, what the output repeats of it, and its tokens."""


@dataclass(frozen=True)
class Prompt:
    origin: str
    shown: dict[str, Any]
    """What the output repeats of it."""
    input_ids: list[int]


def _is_file(entry: str) -> bool:
    try:
        return len(entry) < _LONGEST_PATH and Path(entry).expanduser().is_file()
    except (OSError, RuntimeError, ValueError):
        return False


def prompt_records(entries: list[str]) -> Iterator[tuple[str, Record, Path]]:
    """Yield each prompt's origin, its record, and the folder that its paths start from.

    A picture goes with the next prompt that is typed out; pictures at the very end go with the last.
    """
    pictures = [entry for entry in entries if _is_picture(entry)]
    typed = [index for index, entry in enumerate(entries) if entry not in pictures and not _is_file(entry)]
    if pictures and not typed:
        raise InputError(f"predict_data: '{pictures[0]}' needs a question beside it.")
    for index, entry in enumerate(entries):
        if index in typed:
            if _FILE_NAME.fullmatch(entry):
                raise MissingInput(f"predict_data: there is no file '{entry}'.")
            start = max((earlier + 1 for earlier in typed if earlier < index), default=0)
            own = [name for name in entries[start : None if index == typed[-1] else index] if name in pictures]
            yield f"predict_data, prompt {typed.index(index) + 1}", {"text": entry, "images": own}, Path()
        elif entry not in pictures:
            path = Path(entry).expanduser()
            yield from ((origin, record, path.parent) for origin, record in _records_in(path))


def _is_picture(entry: str) -> bool:
    return bool(_PICTURE_NAME.fullmatch(Path(entry).name.replace(" ", "_") if _is_file(entry) else entry))


def _records_in(path: Path) -> Iterator[tuple[str, Record]]:
    if path.suffix.lower() != ".txt":
        for number, (line, record) in enumerate(numbered_records(path), 1):
            yield place(path, line, number), record
        return
    with open_text(path) as file:
        for number, text in enumerate(iter(lambda: file.readline(-1), ""), 1):
            if text.strip():
                yield f"{path}, line {number}", {"text": text.removesuffix("\n")}


def to_score(record: Record, tokenizer: Any) -> Encoded:
    """A prompt with a response is worded as in training. A pair gives two scores, and bare text is scored as it is."""
    if record.get("prompt") is None and record.get("text") is not None:
        text = text_field(record, "text")
        yield {"text": text}, tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return
    is_pair = any(record.get(name) is not None for name in ("chosen", "pos_resp"))
    for response in answers_of(record) if is_pair else [text_field(record, "response")]:
        prompt = text_field(record, "prompt")
        yield {"prompt": prompt, "response": response}, encode_answer(tokenizer, prompt, response)


def to_continue(record: Record, tokenizer: Any, template: str) -> Encoded:
    if isinstance(messages := record.get("messages"), list) and messages:
        if not all(
            isinstance(turn, dict) and isinstance(turn.get("content"), str) and "role" in turn for turn in messages
        ):
            raise BadRecord("each of 'messages' should be an object with a role and content")
        yield {"messages": messages}, _chat(tokenizer, messages)
        return
    name = next((name for name in ("prompt", "text", "instruction") if record.get(name) is not None), None)
    if name is None:
        raise BadRecord(f"it needs 'prompt', 'text', 'instruction' or 'messages', but has {sorted(record)}")
    text_field(record, name)
    text, extra = str(record[name]), text_field(record, "input") if record.get("input") else ""
    if template == "alpaca":
        turn = {"role": "user", "content": AlpacaTemplate.phrase(text, extra)}
        ids = AlpacaTemplate(tokenizer, "processor").encode([turn])[0].tolist()
    elif template == "chat":
        ids = _chat(tokenizer, [{"role": "user", "content": ChatTemplate.phrase(text, extra)}])
    else:
        ids = tokenizer(ChatTemplate.phrase(text, extra), verbose=False)["input_ids"]
    yield {"prompt": ChatTemplate.phrase(text, extra)}, ids


def _chat(tokenizer: Any, messages: list[dict[str, str]]) -> list[int]:
    import jinja2

    if not tokenizer.chat_template:
        raise InputError("predict_template: the tokenizer has no chat template. Give it one, or pass plain prompts.")
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    except jinja2.TemplateError as error:
        raise BadRecord(f"the chat template refused it: {error}") from None


def read_prompts(entries: list[str], encode: Callable[[Record, Path], Encoded], vocab_size: int) -> list[Prompt]:
    prompts = []
    for origin, record, folder in prompt_records(entries):
        try:
            for shown, ids in encode(record, folder):
                if not ids:
                    raise BadRecord("it has no tokens")
                if max(ids) >= vocab_size:
                    raise BadRecord(f"it holds the token {max(ids)}, outside the model's vocab_size of {vocab_size}")
                prompts.append(Prompt(origin, shown, ids))
        except BadRecord as problem:
            raise InputError(f"{origin}: {problem}.") from None
    if not prompts:
        raise InputError(f"predict_data: {', '.join(entries)} holds no prompt.")
    return prompts
