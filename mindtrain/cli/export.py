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
        "--dtype", choices=["float32", "float16", "bfloat16"], help="default: params_dtype; float32 for --adapter"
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
    parser.add_argument("--adapter", action="store_true", help="write LoRA as a PEFT folder, and do not merge it")
    parser.add_argument("--base", default="", help="the weights to merge an adapter into, if they have moved")
    parser.add_argument("--register_path", default="", help="the folder of your own classes, if the run had one")
    options = parser.parse_args(words)
    if options.adapter and (options.base or options.names != "huggingface"):
        parser.error("--base and --names are for a merged model, and not for --adapter")

    from mindtrain import registry
    from mindtrain.export.adapter import export_adapter
    from mindtrain.export.exporting import export

    with own_log_handlers():
        log_to(logging.StreamHandler(), "note: %(message)s")
        if options.register_path:
            registry.import_user_code(options.register_path)
        common = options.checkpoint.expanduser(), options.folder.expanduser(), options.dtype, options.tokenizer
        if options.adapter:
            exported = export_adapter(*common, options.approximate)
        else:
            names = options.names == "mindformers"
            exported = export(*common, upstream_names=names, approximate=options.approximate, base=options.base)
    print(f"Exported {exported} to {options.folder.expanduser().resolve()}.")
    return 0
