"""Tokenising records into blocks of samples or pairs, and counting whatever is dropped, cut or unused."""

import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from mindtrain.data.conversations.conversation import Conversation
from mindtrain.data.conversations.preferences import training_pair
from mindtrain.data.conversations.reading import Reader
from mindtrain.data.fields import BadRecord, Dropped
from mindtrain.data.source import DataSource, PairUse, Record, Records, each_record, origin_of
from mindtrain.data.summary import Summary
from mindtrain.data.tables import SAMPLE_COLUMNS, Block, Ragged, bounds_of
from mindtrain.data.templates.base import Written
from mindtrain.data.templates.renderer import Rendered, Renderer
from mindtrain.data.workers import in_groups, map_in_order
from mindtrain.errors import InputError
from mindtrain.rows import IGNORED

PAIR_COLUMNS = ("chosen_input_ids", "rejected_input_ids", "answer_ends")
_RECORDS_PER_TASK = 512


@dataclass
class Account:
    """The statistics of one group of records, which a worker sends back.

    Each record is known by its index in the group.
    """

    summary: Summary = field(default_factory=Summary)
    dropped: list[tuple[int, str]] = field(default_factory=list)
    failures: list[tuple[int, str]] = field(default_factory=list)

    def lose(self, index: int, problem: BadRecord) -> None:
        (self.dropped if isinstance(problem, Dropped) else self.failures).append((index, str(problem)))

    def note(self, form: str, unused: list[str], written: Sequence[Written]) -> None:
        self.summary.forms[form] += 1
        for each in written:
            unused = [*unused, *each.unused]
        if unused:
            self.summary.unused_fields.update(list(dict.fromkeys(unused)))
        if written[0].notes:
            self.summary.notes.update(written[0].notes)

    def add_to(self, total: Summary, records: Records, source: DataSource) -> None:
        """Add these records, which follow those that `total` has counted so far."""
        if self.failures:
            index, problem = min(self.failures)
            raise InputError(f"{origin_of(records, total.records + index, source)}: {problem}.")
        for index, reason in sorted(self.dropped):
            origin = total.first_dropped.get(reason) or origin_of(records, total.records + index, source)
            total.drop(reason, origin)
        for name in ("forms", "unused_fields", "notes", "lengths"):
            getattr(total, name).update(getattr(self.summary, name))
        for text in self.summary.system_prompts:
            total.note_system_prompt(text)
        total.records += self.summary.records
        total.cut += self.summary.cut


@dataclass(frozen=True)
class Tokeniser:
    reader: Reader
    renderer: Renderer
    reads_pairs: bool
    pair_use: PairUse | None = None

    def blocks(self, records: Records, source: DataSource) -> Iterator[Block]:
        tasks = in_groups(each_record(records, f"Tokenising {source.key}"), _RECORDS_PER_TASK)
        source.summary.records = 0
        for block, account in map_in_order(self._block, tasks, source.workers, source.uses_processes):
            account.add_to(source.summary, records, source)
            yield block

    def _block(self, records: list[Record]) -> tuple[Block, Account]:
        account, readings, written, indices = Account(Summary(records=len(records))), {}, [], []
        for index, record in enumerate(records):
            try:
                readings[index] = self._read(record)
            except BadRecord as problem:
                account.lose(index, problem)
        ready = iter(self.renderer.write_plain([side for sides, _, _ in readings.values() for side in sides]))
        for index, (sides, form, unused) in readings.items():
            try:
                own = [each or self.renderer.write(side) for side, each in [(side, next(ready)) for side in sides]]
            except BadRecord as problem:
                account.lose(index, problem)
            else:
                account.note(form, unused, own)
                opening = sides[0].turns[0]
                account.summary.note_system_prompt(opening.text if opening.role == "system" else "")
                if any(turn.is_taught and not (turn.content or turn.calls) for side in sides for turn in side.turns):
                    account.summary.notes["an answer is empty, and is taught so"] += 1
                written += own
                indices.append(index)
        if account.failures:
            return {}, account
        rendered = self.renderer.tokenise(written, finds_taught=not self.reads_pairs or self.pair_use == "taught")
        account.summary.lengths = Counter(each.length for each in rendered)
        if self.pair_use:
            return block_of_pairs(rendered, indices, self.pair_use, self.renderer.most_tokens, account), account
        return self._pairs(rendered) if self.reads_pairs else self._samples(rendered, indices, account), account

    def _read(self, record: Record) -> tuple[Sequence[Conversation], str, list[str]]:
        if self.reads_pairs:
            return training_pair(record, self.reader)
        conversation, form, unused = self.reader.training_example(record)
        return [conversation], form, unused

    def _pairs(self, rendered: list[Rendered]) -> Block:
        """Store the pairs.

        The lengths have their own column, because padding or a cut could hide an answer's end in the ids.
        """
        chosen, rejected, most = rendered[::2], rendered[1::2], self.renderer.most_tokens
        ends = [(better.length, worse.length) for better, worse in zip(chosen, rejected)]
        sides = (Ragged.of(each.ids[:most] for each in side) for side in (chosen, rejected))
        return dict(zip(PAIR_COLUMNS, (*sides, Ragged.of(ends))))

    def _samples(self, rendered: list[Rendered], indices: list[int], account: Account) -> Block:
        most, kept = self.renderer.most_tokens, []
        for index, each in zip(indices, rendered):
            if (within := _within_row(each, most)).taught:
                account.summary.cut += each.taught[-1][1] > within.length
                kept.append(within)
            else:
                account.dropped.append((index, _no_room(most)))
        return block_of_samples(kept, most)


def _no_room(most_tokens: int | None) -> str:
    return f"their prompts leave no room for an answer in seq_length {most_tokens}"


def _within_row(sample: Rendered, most_tokens: int | None) -> Rendered:
    """Cut a sample for a row. The row's last token predicts one more, and nothing predicts its first."""
    reach = len(sample.ids) if most_tokens is None else min(len(sample.ids), most_tokens + 1)
    spans = ((max(first, 1), min(stop, reach)) for first, stop in sample.taught)
    return Rendered(sample.ids[:reach], [(first, stop) for first, stop in spans if first < stop], reach)


def _with_last_token_marked(sample: Rendered, most_tokens: int | None) -> Rendered:
    ids = sample.ids[:most_tokens]
    return Rendered(ids, [(len(ids) - 1, len(ids))] * (len(ids) > 1), len(ids))


def block_of_pairs(
    sides: Sequence[Rendered], indices: Sequence[int], use: PairUse, most_tokens: int | None, account: Account
) -> Block:
    """Make one sample of each pair's two sides, so that packing cannot part them. Each side is cut by itself."""
    fit, kept = _within_row if use == "taught" else _with_last_token_marked, []
    for index, whole in zip(indices, zip(sides[::2], sides[1::2])):
        chosen, rejected = pair = [fit(side, most_tokens) for side in whole]
        if not (chosen.taught and rejected.taught):
            account.dropped.append((index, _no_room(most_tokens) if most_tokens else "one side has no answer"))
        elif chosen.ids == rejected.ids:
            within = f" within seq_length {most_tokens}" * bool(most_tokens)
            account.dropped.append((index, f"their answers do not differ{within}"))
        else:
            ends = [side.taught[-1][1] if use == "taught" else side.length for side in whole]
            account.summary.cut += any(end > side.length for end, side in zip(ends, pair))
            kept += pair
    apart = block_of_samples(kept, most_tokens)
    return {name: Ragged(lengths[::2] + lengths[1::2], values) for name, (lengths, values) in apart.items()}


def block_of_samples(samples: Sequence[Rendered], most_tokens: int | None) -> Block:
    """Make next-token targets of the supervised tokens. The token just past `most_tokens` is kept only as a target."""
    lengths = np.array([len(sample.ids) for sample in samples], np.int64)
    starts = bounds_of(lengths)[:-1]
    joined = array.array("i")
    for sample in samples:
        joined.fromlist(sample.ids)
    ids = np.asarray(joined)
    targets = np.full(len(ids), IGNORED, np.int32)
    for start, sample in zip(starts.tolist(), samples):
        for first, stop in sample.taught:
            targets[start + first - 1 : start + stop - 1] = ids[start + first : start + stop]
    positions = np.arange(len(ids)) - np.repeat(starts, lengths)
    most = most_tokens or len(ids)
    in_row = positions < most if (lengths > most).any() else slice(None)
    columns = (values[in_row].astype(np.int32, copy=False) for values in (ids, targets, positions))
    return {name: Ragged(np.minimum(lengths, most), values) for name, values in zip(SAMPLE_COLUMNS, columns)}
