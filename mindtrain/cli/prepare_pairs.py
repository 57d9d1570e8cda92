"""`mindtrain prepare pairs`: pairs of answers as MindRecord files, in MindRLHF's columns."""

import argparse
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from mindtrain.cli.preparing import add_shared_arguments, at_least, parse_with_tokenizer
from mindtrain.errors import InputError

if TYPE_CHECKING:
    from mindtrain.data.summary import Summary


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    add_shared_arguments(parser)
    parser.add_argument("--pad_token_id", type=at_least(0), default=2, help="default: %(default)s, as in MindRLHF")
    parser.add_argument("--ignore_fields", nargs="+", default=[], metavar="FIELD", help="fields not to read")
    parser.add_argument(
        "--special_tokens_in_text",
        choices=("refuse", "token", "text"),
        default="refuse",
        help="what a text means where it spells a special token (default: %(default)s)",
    )
    options, tokenizer = parse_with_tokenizer(parser, words)

    from mindtrain.data.mindrecord_writing import new_folder, write_mindrecords
    from mindtrain.data.pairs.records import FACTS_FILE, FORMAT, VERSION
    from mindtrain.data.summary import Summary

    lists = [f"{side}_{name}" for side in ("chosen", "rejected") for name in ("input_ids", "attention_mask")]
    schema = {name: {"type": "int32", "shape": [-1]} for name in (*lists, "position_id", "loss_mask")}
    summary = Summary()
    with new_folder(options.output) as draft:
        pairs = write_mindrecords(
            draft, "pairs", schema | {"end_ind": {"type": "int64"}}, _rows(options, tokenizer, summary)
        )
        if not pairs:
            raise InputError(f"{options.inputs[0]} holds no pairs.")
        facts = {"pairs": pairs, "seq_length": options.seq_length, "pad_token_id": options.pad_token_id}
        (draft / FACTS_FILE).write_text(json.dumps({"format": FORMAT, "version": VERSION} | facts, indent=2) + "\n")
    print(f"Wrote {pairs} pairs to {options.output}.", *summary.facts(), *summary.losses(), sep="\n  ")
    return 0


def _rows(options: argparse.Namespace, tokenizer: Any, summary: "Summary") -> Iterator[dict[str, Any]]:
    from mindtrain.config.schema import Component
    from mindtrain.config.sections import Dataset
    from mindtrain.data.conversations.reading import Reader
    from mindtrain.data.files.file_records import FileRecords
    from mindtrain.data.pairs.records import pair_from_columns
    from mindtrain.data.source import DataSource
    from mindtrain.data.tables import table_of_blocks
    from mindtrain.data.templates.renderer import Renderer
    from mindtrain.data.templates.reward import RewardTemplate
    from mindtrain.data.tokenising import Tokeniser

    source = DataSource("pairs", Dataset(data_loader=Component(type="HFDataLoader")), 0, summary=summary)
    renderer = Renderer(RewardTemplate(tokenizer, "--tokenizer"), options.special_tokens_in_text, options.seq_length)
    tokeniser = Tokeniser(Reader.ignoring(options.ignore_fields), renderer, reads_pairs=True)
    table = table_of_blocks(tokeniser.blocks(FileRecords(options.inputs, options.files), source))
    summary.seq_length = options.seq_length
    for index in range(len(table)):
        pair = pair_from_columns(table[index], options.seq_length, options.pad_token_id)
        if pair.compared.any():
            summary.cut += pair.was_cut
            yield pair.columns()
        else:
            summary.drop(f"their answers do not differ within --seq_length {options.seq_length}", f"pair {index + 1}")
    summary.require_few_dropped(str(options.inputs[0]), options.max_dropped_share, "--max_dropped_share")
