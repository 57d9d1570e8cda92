"""Reading a record, of text or of MindRLHF's columns, as a pair of token rows."""

from typing import Any, NamedTuple

import numpy as np

from mindtrain.data.fields import BadRecord, text_of
from mindtrain.data.long_texts import enough_of_text
from mindtrain.data.source import Record
from mindtrain.data.templates import in_jinja
from mindtrain.data.token_columns import integers

SIDES = ("chosen", "rejected")
DEFAULT_PAD_ID = 2
FACTS_FILE, FORMAT, VERSION = "pairs.json", "mindtrain-pairs", 1
# Existing reward models were trained on this very text, so it must not change.
_TEMPLATE = "根据以下问题，写一个合适的回答。\n\n### 问题：\n{}\n\n### 回答：\n{}"
CHAT_TEMPLATE = (
    '{% if messages | map(attribute="role") | list != ["user", "assistant"] %}'
    '{{ raise_exception("Only one question with one answer was trained on.") }}{% endif %}'
    "{{ " + in_jinja(_TEMPLATE, "(messages[0].content | trim)", "(messages[1].content | trim)") + " }}"
)
_ANSWER_FIELDS = (("pos_resp", "neg_resp"), SIDES)


class Pair(NamedTuple):
    input_ids: np.ndarray
    """[2, S]: chosen, then rejected."""
    lengths: np.ndarray
    compared: np.ndarray
    """bool [S]: from where the answers part to the end of the longer. All False if they never do."""
    was_cut: bool

    def columns(self) -> dict[str, Any]:
        """Return the pair as MindRLHF stores it."""
        places = np.arange(len(self.compared), dtype=np.int32)
        stored: dict[str, Any] = {}
        for side, ids, length in zip(SIDES, self.input_ids, self.lengths):
            stored |= {f"{side}_input_ids": ids, f"{side}_attention_mask": (places < length).astype(np.int32)}
        last = {"position_id": places, "loss_mask": self.compared.astype(np.int32), "end_ind": int(self.lengths.max())}
        return stored | last


def is_tokenised(record: Record) -> bool:
    return record.get("chosen_input_ids") is not None


def text_field(record: Record, name: str) -> str:
    return text_of(record.get(name), name).strip()


def answers_of(record: Record) -> list[str]:
    """Return the chosen answer and the rejected one."""
    for names in _ANSWER_FIELDS:
        if all(record.get(name) is not None for name in ("prompt", *names)):
            return [text_field(record, name) for name in names]
    present = sorted(name for name, value in record.items() if value is not None)
    raise BadRecord(
        f"it needs 'prompt' with 'chosen' and 'rejected', or with 'pos_resp' and 'neg_resp', but has {present}"
    )


def encode_answer(tokenizer: Any, prompt: str, answer: str) -> list[int]:
    return tokenizer(_TEMPLATE.format(prompt, answer), add_special_tokens=False, verbose=False)["input_ids"]


def pair_from_text(record: Record, tokenizer: Any, seq_length: int, pad_id: int) -> Pair:
    answers = [enough_of_text(answer, tokenizer, seq_length) for answer in answers_of(record)]
    prompt = enough_of_text(text_field(record, "prompt"), tokenizer, seq_length)
    rows = [np.array(encode_answer(tokenizer, prompt, answer)) for answer in answers]
    return _pair(rows, [len(row) for row in rows], seq_length, pad_id)


def pair_from_columns(record: Record, seq_length: int, pad_id: int) -> Pair:
    """An answer ends where its mask does. Only one with no mask is measured by its padding."""
    rows, lengths = [integers(record, f"{side}_input_ids") for side in SIDES], []
    for side, row in zip(SIDES, rows):
        name = f"{side}_attention_mask"
        real = row != pad_id if record.get(name) is None else integers(record, name) != 0
        lengths.append(int(np.flatnonzero(real).max(initial=-1)) + 1)
        if record.get(name) is not None and (len(real) != len(row) or not real[: lengths[-1]].all()):
            raise BadRecord(f"{name} must be as long as its ids, with ones and then zeros; pad on the right")
        if not lengths[-1]:
            raise BadRecord(f"{side}_input_ids is all padding")
    pair = _pair(rows, lengths, seq_length, pad_id)
    if record.get("loss_mask") is None:
        return pair
    stored = _fitted(integers(record, "loss_mask"), seq_length, 0) != 0
    return pair._replace(compared=stored & (np.arange(seq_length) < pair.lengths.max()) & pair.compared.any())


def _fitted(values: np.ndarray, length: int, filler: int) -> np.ndarray:
    return np.pad(values[:length], (0, max(0, length - len(values))), constant_values=filler)


def _pair(rows: list[np.ndarray], lengths: list[int], seq_length: int, pad_id: int) -> Pair:
    ids = np.stack([_fitted(row, seq_length, pad_id) for row in rows]).astype(np.int32)
    kept, places = np.minimum(lengths, seq_length), np.arange(seq_length)
    has_parted = np.logical_or.accumulate((ids[0] != ids[1]) | (places >= kept.min()))
    return Pair(ids, kept, has_parted & (places < kept.max()), max(lengths) > seq_length)
