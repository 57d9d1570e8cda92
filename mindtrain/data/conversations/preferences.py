"""Reading a record as a preference pair, in the formats of TRL, LLaMA-Factory, ms-swift and HH-RLHF."""

import os
import re
from dataclasses import replace
from typing import NamedTuple

from mindtrain.data import fields as names
from mindtrain.data.conversations.conversation import Conversation, Turn
from mindtrain.data.conversations.reading import FORMS_OF_MESSAGES, Reader, RecordParts, present
from mindtrain.data.conversations.record_fields import Fields, switch_of
from mindtrain.data.fields import BadRecord, Dropped
from mindtrain.data.source import Record

_WHOLE, _HH_RLHF, _TEXTS = "pairs of whole conversations", "HH-RLHF pairs", "pairs of texts"
PAIRS_OF_MESSAGES = (
    *(f"{form} {pairs}" for form in FORMS_OF_MESSAGES for pairs in ("pairs", "pairs of ms-swift")),
    *(_WHOLE, _HH_RLHF, _TEXTS),
)
"""The forms of pair whose question is a list of messages. In every other form, it is an instruction."""
PAIR_FORMS = (
    "A pair is 'prompt' with 'chosen' and 'rejected' (TRL, LLaMA-Factory); 'chosen' and 'rejected' as whole "
    "conversations or HH-RLHF transcripts; or a record with its answer and 'rejected_response' (ms-swift)"
)
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
_ANSWER_OPENS = "\n\nAssistant:"
_WHOLE_WORDS = re.compile(r".*\S(?=\s)", re.DOTALL)


class PairReading(NamedTuple):
    sides: tuple[Conversation, Conversation]
    """The chosen conversation and the rejected one. Only the turns from where they first differ are supervised."""
    form: str
    unused: list[str]


def is_pair(record: Record, reader: Reader) -> bool:
    return RecordParts(record, reader).fields.first(names.REJECTED) is not None


def read_pair(record: Record, reader: Reader) -> PairReading:
    parts = RecordParts(record, reader)
    asked, has_own_chosen = parts.question(), parts.fields.first(names.CHOSEN) is not None
    is_text = all(isinstance(parts.fields.left.get(name), str) for name in ("chosen", "rejected"))
    chosen, rejected = parts.answer(names.CHOSEN), parts.answer(names.REJECTED)
    form = f"{parts.form} pairs" if parts.form else _WHOLE
    if not has_own_chosen:
        # In ms-swift's form, the conversation's own answer is the better one.
        before = Conversation(asked).without_last_answer().turns
        asked, chosen, form = before, asked[len(before) :] or parts.answer(), f"{form} of ms-swift"
    if not parts.form and is_text:
        question, chosen, rejected, form = _within_texts(chosen[0].content, rejected[0].content, parts)
        asked += question
    if not chosen or not rejected:
        raise _not_a_pair(record)
    chosen, rejected = _after(asked, chosen), _after(asked, rejected)
    shared = _shared_turns(chosen, rejected)
    if not any(turn.role == "user" for turn in chosen[:shared]):
        raise _not_a_pair(record)
    question = [replace(turn, is_taught=False) for turn in chosen[:shared]]
    conversation, _, unused = parts.finish(question + chosen[shared:])
    return PairReading((conversation, replace(conversation, turns=question + rejected[shared:])), form, unused)


def training_pair(record: Record, reader: Reader) -> PairReading:
    """Read a pair to train on. Raise `Dropped` if its weight is 0."""
    reading = read_pair(record, reader)
    for field in names.WEIGHT:
        if field in reading.unused and switch_of(Fields(record, reader.ignored).left.get(field)) is False:
            raise Dropped(f"their '{field}' is 0")
    return reading


def _not_a_pair(record: Record) -> BadRecord:
    return BadRecord(
        "it needs 'prompt' with 'chosen' and 'rejected', or with 'pos_resp' and 'neg_resp', "
        f"but has {present(record)}. {PAIR_FORMS}. Name other columns in the loader's 'columns'"
    )


def _after(asked: list[Turn], side: list[Turn]) -> list[Turn]:
    """Return one side as a whole conversation.

    A record gives either the answer alone, or a conversation that repeats the prompt.
    """
    if side[0].role == "assistant":
        return asked + side
    said = [turn.text for turn in side]
    for turn in asked:
        if turn.role == "user" and not any(turn.text.strip() in text for text in said):
            raise BadRecord("its answers are whole conversations, but they do not hold its prompt")
    return [turn for turn in asked if turn.role == "system" and turn.text not in said] + side


def _shared_turns(chosen: list[Turn], rejected: list[Turn]) -> int:
    last = min(len(chosen), len(rejected)) - 1
    shared = next((index for index in range(last) if chosen[index].as_message() != rejected[index].as_message()), last)
    if any(side[place].role != "assistant" for side in (chosen, rejected) for place in (shared, -1)):
        raise BadRecord("its two sides should be the same up to an answer, and each should end with an answer")
    return shared


def _within_texts(chosen: str, rejected: str, parts: RecordParts) -> tuple[list[Turn], list[Turn], list[Turn], str]:
    """Split two texts into a prompt and two answers. The prompt is the start that the texts share."""
    shared = os.path.commonprefix([chosen, rejected])
    if _SPEAKER.match(shared) and _ANSWER_OPENS in shared:
        # An answer may itself contain "Assistant:", so only the shared part is searched for it.
        transcript = shared.rpartition(_ANSWER_OPENS)[0]
        _, *pieces = _SPEAKER.split(transcript)
        question = [
            Turn("user" if speaker == "Human" else "assistant", text.strip())
            for speaker, text in zip(pieces[::2], pieces[1::2])
        ]
        start, form = len(transcript + _ANSWER_OPENS), _HH_RLHF
    else:
        # Any other text in the record may be the real prompt, under a name that we do not know.
        has_other_text = any(isinstance(value, str) for value in parts.fields.unused().values())
        words = None if has_other_text else _WHOLE_WORDS.match(shared)
        question, start, form = [Turn("user", words[0])] if words else [], words.end() if words else 0, _TEXTS
    better, worse = ([Turn("assistant", text[start:].strip(), is_taught=True)] for text in (chosen, rejected))
    return question, better, worse, form
