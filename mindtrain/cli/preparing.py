"""What the kinds of `mindtrain prepare` share."""

import argparse
import re
from pathlib import Path
from typing import Any

from mindtrain import hub, registry
from mindtrain.cli.arguments import unrecognized
from mindtrain.config.overrides import parse_overrides
from mindtrain.config.schema import Component
from mindtrain.config.sections import Dataset
from mindtrain.errors import InputError, suggestion


def at_least(least: int) -> Any:
    """Return an argparse type for a whole number."""

    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"should be a whole number, {least} or more")
        return int(text)

    return whole_number


def _columns(text: str) -> list[tuple[str, str]]:
    """A comma separates entries only before the next `FIELD=`, because a column's name may hold a comma."""
    entries = [entry.partition("=") for entry in re.split(r",(?=[^,=]+=)", text)]
    if not all(field.strip() and column.strip() for field, _, column in entries):
        raise argparse.ArgumentTypeError("should be FIELD=COLUMN, as in prompt=Question,chosen=Better")
    return [(field.strip(), column.strip()) for field, _, column in entries]


def add_shared_arguments(parser: argparse.ArgumentParser, seq_length: int = 1024) -> None:
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders or patterns")
    parser.add_argument("--output", required=True, type=Path, metavar="FOLDER", help="a new or empty folder")
    parser.add_argument(
        "--tokenizer", required=True, help="a Hugging Face folder, a hub name, or a registered tokenizer's type"
    )
    parser.add_argument("--vocab_file", help="for a type of tokenizer that reads one")
    parser.add_argument(
        "--seq_length", type=at_least(1), default=seq_length, help="the model's seq_length (default: %(default)s)"
    )
    parser.add_argument("--encoding", help="of text files that are not Unicode, such as gbk")
    parser.add_argument(
        "--columns",
        type=_columns,
        action="extend",
        default=[],
        metavar="FIELD=COLUMN,...",
        help="the files' own names for fields, as in prompt=Question",
    )
    parser.add_argument("--sheet", help="the sheet to read, where a workbook has several")
    parser.add_argument(
        "--max_dropped_share",
        type=float,
        default=0.1,
        help="the share of records that may be lost (default: %(default)s)",
    )
    parser.add_argument("--register_path", default="", help="a folder of your own classes")
    parser.epilog = "Any other key of the tokenizer is set as --tokenizer.KEY VALUE."


def parse_with_tokenizer(parser: argparse.ArgumentParser, words: list[str]) -> tuple[argparse.Namespace, Any]:
    """Return the options, with `inputs` as a list of files and `files` as how to read them, and the tokenizer."""
    options, rest = parser.parse_known_args(words)
    if rest and not rest[0].startswith("--tokenizer."):
        parser.error(unrecognized(rest, words))
    keys = {key.removeprefix("tokenizer."): value for key, value in parse_overrides(rest).items()}
    if options.vocab_file:
        keys["vocab_file"] = options.vocab_file

    from mindtrain.data.files.file_options import FileOptions
    from mindtrain.data.files.finding import find_files
    from mindtrain.data.mindrecord_writing import check_is_new

    if len(columns := dict(options.columns)) < len(options.columns):
        parser.error("argument --columns: a field is named twice")
    options.files = FileOptions("--", options.encoding, columns, options.sheet)
    options.inputs, options.output = find_files(options.inputs, "INPUT"), options.output.expanduser()
    check_is_new(options.output)
    if options.register_path:
        registry.import_user_code(options.register_path)
    return options, _tokenizer(options.tokenizer, keys)


def _tokenizer(name: str, keys: dict[str, Any]) -> Any:
    from mindtrain.data.source import DataSource

    types = registry.registered("tokenizer")
    is_folder = Path(name).expanduser().is_dir()
    is_type = name in types or (not is_folder and name.isidentifier() and "Tokenizer" in name)
    if not is_type and not is_folder and not hub.is_hub_name(name):
        raise InputError(f"--tokenizer: '{name}' is not a folder or a type. {suggestion(name, types)}".strip())
    kind, folder = (name, "") if is_type else ("AutoTokenizer", name)
    source = DataSource("", Dataset(data_loader=Component(type="MindDataset")), 0, pretrained_model_dir=folder)
    try:
        return registry.build("tokenizer", Component(**{"type": kind} | keys), "--tokenizer", source=source).load()
    except InputError as error:
        problems = (text.replace("pretrained_model_dir:", "--tokenizer:") for text in error.problems)
        raise InputError(*(re.sub(r"^tokenizer\.", "--tokenizer.", text) for text in problems)) from None
