"""The names that a record's fields go by in other tools, and how a field's value is read as text."""

from typing import Any

from mindtrain.data.files.written_numbers import SpellingLost

# Within each group, the first name that a record has is the one that is read.
MESSAGES = ("messages", "conversations", "conversation")
SYSTEM = ("system", "system_prompt")
QUESTION = ("instruction", "prompt", "question", "query")
CONTEXT = ("input", "context")
ANSWER = ("output", "completion", "response", "answer")
CHOSEN = ("pos_resp", "chosen")
REJECTED = ("neg_resp", "rejected", "rejected_response", "rejected_messages")
TOOLS = ("tools", "functions")
LABEL = ("label", "kto_tag")
WEIGHT = ("weight", "loss", "loss_scale", "train", "training")
IMAGES = ("images", "image")
OTHER_MEDIA = ("videos", "video", "audios", "audio")

MAYBE_FALSE = ("0", "0.0", "-1", "-1.0", "no", "bad", "rejected", "undesirable", "否")
"""A label with one of these values is ambiguous: it may mark a bad answer, or name a class."""
STRUCTURED = (*MESSAGES, *TOOLS, "history", "documents", "chat_template_kwargs", "rejected_messages")
"""These fields hold a list or an object, which is written as JSON in a table's cell."""
TEXT_OR_MESSAGES = ("prompt", "completion", "chosen", "rejected", "rejected_response")
KNOWN = frozenset(
    (*SYSTEM, *QUESTION, *CONTEXT, *ANSWER, *CHOSEN, *REJECTED, *LABEL, *IMAGES, *STRUCTURED, "text", "reasoning")
)


class BadRecord(ValueError):
    """A record cannot be used. The message says why, and the caller adds which record it is."""


class Dropped(BadRecord):
    """A record is valid, but cannot be trained on as it was meant.

    The message completes "they were dropped, because ...".
    """


def text_of(value: Any, field: str) -> str:
    if type(value) is str and value.isascii():
        return value
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
        raise BadRecord(f"'{field}' should be text, not {repr(value)[:60]}")
    if isinstance(value, SpellingLost):
        raise BadRecord(
            f"the datasets library read '{field}' as the number {value}, which may not be how it was written. "
            "Name local files, plain or gzipped, as data_files, with no data_dir or slice of a split"
        )
    try:
        return str(value).encode().decode()
    except UnicodeEncodeError:
        raise BadRecord(f"'{field}' holds half of a surrogate pair, which is not text") from None
