"""`mindtrain prepare pairs`: pairs of answers as MindRecord files, in MindRLHF's columns."""

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from mindtrain.cli.preparing import add_shared_arguments, at_least, parse_with_tokenizer
from mindtrain.errors import InputError


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    add_shared_arguments(parser)
    parser.add_argument("--pad_token_id", type=at_least(0), default=2, help="default: %(default)s, as in MindRLHF")
    options, tokenizer = parse_with_tokenizer(parser, words)

    from mindtrain.data.mindrecord_writing import new_folder, write_mindrecords
    from mindtrain.data.pairs.records import FACTS_FILE, FORMAT, VERSION

    lists = [f"{side}_{name}" for side in ("chosen", "rejected") for name in ("input_ids", "attention_mask")]
    schema = {name: {"type": "int32", "shape": [-1]} for name in (*lists, "position_id", "loss_mask")}
    tally: Counter[str] = Counter()
    with new_folder(options.output) as draft:
        pairs = write_mindrecords(
            draft, "pairs", schema | {"end_ind": {"type": "int64"}}, _rows(options, tokenizer, tally)
        )
        if not pairs:
            raise InputError(
                f"--seq_length: in none of the {tally['identical']} pairs of {options.inputs[0]} "
                f"do the answers differ within {options.seq_length} tokens."
            )
        facts = {"pairs": pairs, "seq_length": options.seq_length, "pad_token_id": options.pad_token_id}
        (draft / FACTS_FILE).write_text(json.dumps({"format": FORMAT, "version": VERSION} | facts, indent=2) + "\n")
    print(
        f"Wrote {pairs} pairs to {options.output}; {tally['cut']} of them are cut short. "
        f"Dropped {tally['identical']} that are identical within {options.seq_length} tokens."
    )
    return 0


def _rows(options: argparse.Namespace, tokenizer: Any, tally: Counter[str]) -> Iterator[dict[str, Any]]:
    from mindtrain.data.fields import BadRecord
    from mindtrain.data.pairs.records import pair_from_text
    from mindtrain.data.record_files import numbered_records, place

    for path in options.inputs:
        for number, (line, record) in enumerate(numbered_records(path), 1):
            try:
                pair = pair_from_text(record, tokenizer, options.seq_length, options.pad_token_id)
            except BadRecord as problem:
                raise InputError(f"{place(path, line, number)}: {problem}.") from None
            if pair.compared.any():
                tally["cut"] += pair.was_cut
                yield pair.columns()
            else:
                tally["identical"] += 1
