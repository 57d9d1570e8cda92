"""Marking the place of each image in a conversation with one `IMAGE` token, whichever convention its record used."""

import re
from dataclasses import replace
from typing import Any

from mindtrain.data.conversations.conversation import IMAGE, Conversation, Turn
from mindtrain.data.fields import BadRecord

_LLAVA_IMAGE, _TEXT_ONLY = "<image>", "<|text|>"
_PATH_OPENS, _PATH_CLOSES = "<|reserved_special_token_3|>", "<|reserved_special_token_4|>"
_INLINE_PATH = re.compile(f"{re.escape(_PATH_OPENS)}(.*?){re.escape(_PATH_CLOSES)}", re.DOTALL)


def with_images(conversation: Conversation) -> Conversation:
    """Return the conversation with its images listed and marked.

    A record gives the paths either inside its turns or in a list. Listed images with no marks go before the first
    question.
    """
    turns = [replace(turn, content=_text(turn), context=None) for turn in conversation.turns]
    inline = [path.strip() for turn in turns for path in _INLINE_PATH.findall(turn.content)]
    if inline and conversation.images:
        raise BadRecord("it names images both inside its turns and beside them")
    images = [_path(path) for path in inline or conversation.images]
    for turn in turns:
        turn.content = _marked(turn.content, bool(images))
    marks = sum(turn.content.count(IMAGE) for turn in turns)
    if images and not marks:
        first = next((turn for turn in turns if turn.role == "user"), turns[0])
        first.content = IMAGE * len(images) + first.content
    elif marks != len(images):
        raise BadRecord(f"it names {len(images)} image(s), but its turns have {marks} {IMAGE} or {_LLAVA_IMAGE} marks")
    return replace(conversation, turns=turns, images=images)


def _text(turn: Turn) -> str:
    return turn.content if turn.context is None else f"{turn.content}\n{turn.context}".strip()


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
