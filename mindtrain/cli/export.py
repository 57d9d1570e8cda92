"""`mindtrain export`: a checkpoint as a Hugging Face folder."""

import argparse
import logging
from pathlib import Path

from mindtrain.cli.common import log_to, own_log_handlers


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.add_argument(
        "checkpoint", type=Path, help="a checkpoint; or a folder of them, or an output_dir, for the newest"
    )
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--dtype", choices=["float32", "float16", "bfloat16"], help="default: the recipe's params_dtype"
    )
    parser.add_argument(
        "--tokenizer", default="", help="a folder or hub name (default: the tokenizer that the run used)"
    )
    parser.add_argument(
        "--names",
        choices=["huggingface", "mindformers"],
        default="huggingface",
        help="of the tensors; see docs/weights.md",
    )
    parser.add_argument(
        "--approximate", action="store_true", help="export even what transformers cannot compute exactly"
    )
    parser.add_argument("--register_path", default="", help="the folder of your own classes, if the run had one")
    options = parser.parse_args(words)

    from mindtrain import registry
    from mindtrain.export.exporting import export

    with own_log_handlers():
        log_to(logging.StreamHandler(), "note: %(message)s")
        if options.register_path:
            registry.import_user_code(options.register_path)
        exported = export(
            options.checkpoint.expanduser(),
            options.folder.expanduser(),
            options.dtype,
            options.tokenizer,
            upstream_names=options.names == "mindformers",
            approximate=options.approximate,
        )
    print(f"Exported {exported} to {options.folder.expanduser().resolve()}.")
    return 0
