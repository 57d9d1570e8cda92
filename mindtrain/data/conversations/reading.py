"""Reading a record as a conversation. A record may use the field names of any common tool, and may mix them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from mindtrain import limits
from mindtrain.config.conversations import checked_options
from mindtrain.data import fields as names
from mindtrain.data.conversations.conversation import Conversation, Turn
from mindtrain.data.conversations.messages import REASONING, MessageReader
from mindtrain.data.conversations.record_fields import IGNORE_KEY, Fields, is_empty, list_of, parsed, switch_of
from mindtrain.data.fields import BadRecord, Dropped, text_of
from mindtrain.data.source import Record

OPENAI, SHAREGPT, TRL_MESSAGES = "OpenAI messages", "ShareGPT", "prompt and completion as messages"
FORMS_OF_MESSAGES = (OPENAI, SHAREGPT, TRL_MESSAGES)
"""The forms that hold a list of messages. Every other form holds an instruction."""
TEXT = "text"
_FORMS = {"instruction": "Alpaca", "input": "input and output", "prompt": "prompt and completion", "text": TEXT}
_RENAME = "Name other columns in the loader's 'columns'"


class Reading(NamedTuple):
    conversation: Conversation
    form: str
    unused: list[str]


@dataclass(frozen=True)
class Reader:
    ignored: frozenset[str] = frozenset()
    sees_images: bool = False

    @classmethod
    def ignoring(cls, fields: list[str], sees_images: bool = False) -> "Reader":
        return cls(frozenset(name.strip().lower() for name in fields), sees_images)

    def training_example(self, record: Record) -> Reading:
        """Read a record to train on. It must have an answer, and `Dropped` is raised if that is marked as bad."""
        parts = RecordParts(record, self)
        reason = parts.reason_to_drop()
        reading = _answered(record, parts)
        if reason:
            raise Dropped(reason)
        if not any(turn.is_taught for turn in reading.conversation.turns):
            raise Dropped("each of their answers has a weight of 0")
        return reading

    def answered(self, record: Record) -> Reading:
        """Read a record with its answer, good or bad."""
        return _answered(record, RecordParts(record, self))

    def prompt(self, record: Record) -> Reading:
        """Read a record as a prompt.

        Its last answer is left out, so that a held-out file can be used for prediction as it is.
        """
        parts = RecordParts(record, self)
        turns = parts.question(takes_text=True)
        if not parts.form:
            raise BadRecord(f"it needs 'prompt', 'text', 'instruction' or 'messages', but has {present(record)}")
        for field in (*names.ANSWER, *names.CHOSEN, *names.REJECTED, *names.LABEL, *REASONING):
            parts.fields.left.pop(field, None)
        reading = parts.finish(turns)
        if not (asked := reading.conversation.without_last_answer()).turns:
            raise BadRecord("it asks nothing")
        return reading._replace(conversation=asked)


def present(record: Record) -> str:
    return f"{sorted(name for name, value in record.items() if value is not None)!r:.400}"


def _answered(record: Record, parts: "RecordParts") -> Reading:
    turns = parts.question()
    if turns and turns[-1].role != "assistant":
        turns += parts.answer()
    # An instruction needs an answer of its own. The answers in its history do not count.
    last = turns if parts.form in FORMS_OF_MESSAGES else turns[-1:]
    if not parts.form or not any(turn.role == "assistant" for turn in last):
        raise BadRecord(_why_no_answer(record, parts))
    return parts.finish(turns)


def _repeats(text: str, turns: list[Turn]) -> bool:
    """Whether a text is part of a turn, or is all of the turns written out in some template."""
    spoken = [turn for turn in turns if turn.role != "system"]
    return any(text in turn.text for turn in turns) or all(turn.content.strip() in text for turn in spoken)


def _why_no_answer(record: Record, parts: "RecordParts") -> str:
    if parts.fields.first(names.REJECTED):
        return (
            "it is a pair of answers, which is for a reward model or for task: {type: dpo}. "
            "To teach only the better, set columns: {output: chosen}"
        )
    if parts.form in (OPENAI, SHAREGPT):
        return f"'{parts.asked_in}' has no assistant turn"
    nulls = [name for name, value in record.items() if value is None and name.strip().lower() in names.ANSWER]
    if parts.form and nulls:
        return f"its '{nulls[0]}' is empty. Give the answer, or delete the record"
    advice = "Running text is read by TextCorpusDataLoader" if parts.fields.first(["text"]) else _RENAME
    return f"it needs 'instruction' and 'output', or 'messages', but has {present(record)}. {advice}"


class RecordParts:
    """Parses one record.

    Each method removes the fields that it reads, and `finish` checks and reports those that remain.
    """

    def __init__(self, record: Record, reader: Reader) -> None:
        self.fields = Fields(record, reader.ignored)
        self.messages = MessageReader(reader.ignored, reader.sees_images)
        self.form = self.asked_in = ""

    def question(self, takes_text: bool = False) -> list[Turn]:
        """Return the system turn, the history and what is asked. A list of messages may hold its answers too."""
        fields = self.fields
        system, history = fields.take_text(names.SYSTEM), self._history()
        fallbacks = ("text", "input") if takes_text else ("input",)
        self.asked_in, asked = fields.take((*names.MESSAGES, *names.QUESTION, *fallbacks))
        if asked is None:
            turns = []
        elif self.asked_in in names.MESSAGES or isinstance(asked, list):
            asked = list_of(asked, self.asked_in)
            turns = self.messages.turns(asked, self.asked_in)
            is_sharegpt = bool(asked) and any(key.strip().lower() == "from" for key in asked[0])
            self.form = SHAREGPT if is_sharegpt else OPENAI if self.asked_in in names.MESSAGES else TRL_MESSAGES
        else:
            is_dolly = self.asked_in == "instruction" and fields.first(("context", "response")) is not None
            self.form = "Dolly" if is_dolly else _FORMS.get(self.asked_in, "question and answer")
            turns = [Turn("user", text_of(asked, self.asked_in), fields.take_text(names.CONTEXT))]
        opening = turns[:1] if turns and turns[0].role == "system" else []
        if system and not (opening and opening[0].content == system):
            return [Turn("system", system), *opening, *history, *turns[len(opening) :]]
        return [*opening, *history, *turns[len(opening) :]]

    def _history(self) -> list[Turn]:
        if (history := self.fields.left.pop("history", None)) is None:
            return []
        history, turns = list_of(history, "history"), []
        if all(isinstance(item, dict) for item in history):
            return self.messages.turns(history, "history")
        for pair in history:
            if not isinstance(pair, list) or len(pair) != 2:
                raise BadRecord("'history' should be a list of [question, answer] pairs")
            question, answer = (text_of(text, "history") for text in pair)
            turns += [Turn("user", question), Turn("assistant", answer, is_taught=True)]
        return turns

    def answer(self, fields: tuple[str, ...] = names.ANSWER) -> list[Turn]:
        field, value = self.fields.take(fields)
        if value is None:
            return []
        if isinstance(value, list | dict):
            return self.messages.turns(value, field)
        reasoning = self.fields.take_text(REASONING) if fields == names.ANSWER else ""
        return [Turn("assistant", text_of(value, field), reasoning=reasoning, is_taught=True)]

    def reason_to_drop(self) -> str | None:
        """Return why to drop the record, if a field marks its answer as bad, as in KTO's data, or its weight is 0."""
        left, reason = self.fields.left, None
        for field in [name for name in (*names.LABEL, *names.WEIGHT) if name in left]:
            spelling = str(left[field]).strip().lower()
            if field in names.LABEL and spelling in names.MAYBE_FALSE:
                raise BadRecord(
                    f"its '{field}' is {left[field]}, which may mark a bad answer or name a class. "
                    f"Write false for a bad answer, or list '{field}' in {IGNORE_KEY}"
                )
            if (is_on := switch_of(spelling)) is not None:
                del left[field]
            if is_on is False:
                is_label = field in names.LABEL
                reason = f"their '{field}' is {'false, which marks a bad answer' if is_label else '0'}"
        return reason

    def finish(self, turns: list[Turn]) -> Reading:
        if len(turns) > limits.TURNS:
            raise BadRecord(f"it has {len(turns):,} turns, more than the limit of {limits.TURNS:,}")
        conversation = Conversation(turns, images=self.messages.images)
        if not self.fields.left:
            return Reading(conversation, self.form, [])
        conversation.tools, conversation.options = self._tools(), self._options()
        if listed := self._listed_images():
            if conversation.images:
                raise BadRecord("it names images both inside its turns and beside them")
            conversation.images = listed
        unused = self.fields.unused()
        for field in (*names.CONTEXT, *REASONING):
            text = str(unused.get(field, "")).strip()
            if text and not any(text in turn.text or text in turn.reasoning for turn in turns):
                raise BadRecord(
                    f"its '{field}' has no place in its messages. Move it there, or list it in {IGNORE_KEY}"
                )
        for field in () if self.form in FORMS_OF_MESSAGES else names.QUESTION:
            if (text := str(unused.get(field, "")).strip()) and not _repeats(text, turns):
                raise BadRecord(
                    f"its '{self.asked_in}' and its '{field}' ask different things. To keep both, set "
                    f"columns: {{input: {field}}}; or else list one in {IGNORE_KEY}"
                )
        return Reading(conversation, self.form, list(unused))

    def _tools(self) -> list[dict[str, Any]]:
        field, value = self.fields.take(names.TOOLS)
        value = parsed(value, field)
        tools = [parsed(tool, field) for tool in ([value] if isinstance(value, dict) else list_of(value, field))]
        if not all(isinstance(tool, dict) for tool in tools):
            raise BadRecord(f"each of '{field}' should be an object that describes a function")
        # Chat templates expect OpenAI's wrapper, which LLaMA-Factory's data leaves out.
        return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]

    def _options(self) -> dict[str, Any]:
        left = self.fields.left
        options = parsed(left.pop("chat_template_kwargs", None), "chat_template_kwargs") or {}
        if not isinstance(options, dict):
            raise BadRecord("'chat_template_kwargs' should be an object")
        if documents := list_of(left.pop("documents", None), "documents"):
            options = {"documents": documents} | options
        if (thinks := switch_of(left.get("enable_thinking"))) is not None:
            options = {"enable_thinking": thinks} | options
            del left["enable_thinking"]
        try:
            return checked_options({name: value for name, value in options.items() if value is not None})
        except ValueError as error:
            raise BadRecord(f"in 'chat_template_kwargs', {error}") from None

    def _listed_images(self) -> list[Any]:
        unused = self.fields.unused()
        for field in (*names.OTHER_MEDIA, *(() if self.messages.sees_images else names.IMAGES)):
            if field in unused:
                what = (
                    "a picture, which the model cannot see" if field in names.IMAGES else "media, which no model takes"
                )
                raise BadRecord(f"its '{field}' names {what}. To use the words alone, list it in {IGNORE_KEY}")
        given = [self.fields.left.pop(field) for field in names.IMAGES if not is_empty(unused.get(field))]
        lists = [paths if isinstance(paths, list) else [paths] for paths in given] or [[]]
        if lists[0] != lists[-1]:
            raise BadRecord("its 'image' and its 'images' name different files. Keep one of the two")
        return lists[0]
