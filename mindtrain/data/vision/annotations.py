"""Reading a record, in any of its usual forms, as turns in which each image is one IMAGE mark."""

import re
from typing import Any, NamedTuple

from mindtrain.data.conversations import Turn, turns_of
from mindtrain.data.fields import BadRecord
from mindtrain.data.source import Record

IMAGE = "<|image|>"
_LLAVA_IMAGE, _TEXT_ONLY = "<image>", "<|text|>"
_PATH_OPENS, _PATH_CLOSES = "<|reserved_special_token_3|>", "<|reserved_special_token_4|>"
_INLINE_PATH = re.compile(f"{re.escape(_PATH_OPENS)}(.*?){re.escape(_PATH_CLOSES)}", re.DOTALL)


class Conversation(NamedTuple):
    turns: list[Turn]
    images: list[str]
    """One path for each mark, as it was written."""


def conversation_of(record: Record) -> Conversation:
    record = {name.strip().lower(): value for name, value in record.items() if value is not None}
    flattened = {
        name: [_with_plain_content(turn) for turn in record[name]]
        for name in ("messages", "conversations")
        if isinstance(record.get(name), list)
    }
    turns = turns_of({**record, **flattened}, lambda instruction, extra: f"{instruction}\n{extra}".strip())
    given = [record[name] for name in ("images", "image") if record.get(name)]
    lists = [paths if isinstance(paths, list) else [paths] for paths in given] or [[]]
    if lists[0] != lists[-1]:
        raise BadRecord("its 'image' and its 'images' name different files. Keep one of the two")
    return with_images(turns, lists[0])


def with_images(turns: list[Turn], listed: list[Any]) -> Conversation:
    """Paths are either inside the turns or `listed`. Listed ones with no marks go before the first question."""
    inline = [path.strip() for turn in turns for path in _INLINE_PATH.findall(turn["content"])]
    if inline and listed:
        raise BadRecord("it names images both inside its turns and beside them")
    images = [_path(path) for path in inline or listed]
    turns = [turn | {"content": _marked(turn["content"], bool(images))} for turn in turns]
    marks = sum(turn["content"].count(IMAGE) for turn in turns)
    if images and not marks:
        first = next((turn for turn in turns if turn["role"] == "user"), turns[0])
        first["content"] = IMAGE * len(images) + first["content"]
    elif marks != len(images):
        raise BadRecord(f"it names {len(images)} image(s), but its turns have {marks} {IMAGE} or {_LLAVA_IMAGE} marks")
    return Conversation(turns, images)


def _marked(text: str, has_images: bool) -> str:
    # In a record with no images, "<image>" is only text, as in a question about SVG.
    text = (text.replace(_LLAVA_IMAGE, IMAGE) if has_images else text).removeprefix(_TEXT_ONLY)
    text = _INLINE_PATH.sub("" if IMAGE in text else IMAGE, text)
    if _PATH_OPENS in text or _PATH_CLOSES in text:
        raise BadRecord(f"an image's path must stand between {_PATH_OPENS} and {_PATH_CLOSES}")
    return text


def _path(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise BadRecord(f"an image should be a path, not {repr(value)[:60]}")
    if re.match(r"\w+://|data:", value):
        raise BadRecord("its image is a URL. Download it, and give its path")
    return value


def _with_plain_content(turn: Any) -> Any:
    if not isinstance(turn, dict) or not isinstance(turn.get("content"), list):
        return turn
    return turn | {"content": "".join(map(_part_as_text, turn["content"]))}


def _part_as_text(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return part["text"]
    if kind != "image":
        raise BadRecord(f"each part of a turn's content should be text or an image, not {repr(part)[:60]}")
    path = part.get("image") or part.get("path") or part.get("url")
    return IMAGE if path is None else f"{_PATH_OPENS}{_path(path)}{_PATH_CLOSES}{IMAGE}"
