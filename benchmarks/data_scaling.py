"""Prepares data at two sizes, each in a fresh process, and compares the time and the memory.

    python benchmarks/data_scaling.py [--records 50000 500000] [--pack_strategy best_fit]

Time is CPU time, after the imports. Memory is the peak of what the process owns, sampled every 20 ms:
pages of mapped scratch files, which the kernel takes back as it likes, are left out.
"""

import argparse
import json
import logging
import multiprocessing
import os
import random
import re
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

KINDS = ["instructions", "corpus"]
WORDS = ["apple", "river", "stone", "cloud", "tiger", "piano", "熊猫", "春天", "天气"]


def owned_mib() -> float:
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def write_records(path: Path, count: int) -> None:
    rng = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            question, answer = (" ".join(rng.choices(WORDS, k=rng.randint(1, most))) for most in (8, 24))
            file.write(json.dumps({"instruction": question, "output": answer}, ensure_ascii=False) + "\n")


def word_tokenizer(folder: Path) -> str:
    """The cheapest there is, so that the time is mostly ours."""
    import tokenizers
    import transformers

    vocabulary = {word: number for number, word in enumerate(["?", "</s>", *WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    return str(folder)


def measure(kind: str, path: Path, strategy: str) -> tuple[float, float]:
    from mindtrain import load_recipe
    from mindtrain.cli import main as command
    from mindtrain.training.job import prepare_job

    logging.basicConfig(level=logging.INFO, format="  %(message)s")

    os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=path.parent)
    tokenizer = word_tokenizer(path.parent / "tokenizer")

    def instructions(file: Path) -> None:
        handlers = [
            {"type": "AlpacaInstructDataHandler", "tokenizer": {"pretrained_model_dir": tokenizer}},
            {"type": "PackingHandler", "pack_strategy": strategy},
        ]
        loader = {"type": "HFDataLoader", "path": "json", "data_files": str(file), "handler": handlers}
        # Only this process's time and memory are measured, so it must do all of the work.
        overrides = {"train_dataset.data_loader": loader, "train_dataset.num_parallel_workers": 1, "do_eval": False}
        prepare_job(load_recipe("quickstart", overrides), 1).require_everything()

    def corpus(file: Path) -> None:
        words = ["--tokenizer", tokenizer, "--text_field", "output", "--workers", "1"]
        assert command(["prepare", "corpus", str(file), "--output", f"{file}.corpus", *words]) == 0

    work = {"instructions": instructions, "corpus": corpus}[kind]
    write_records(warm_up := path.with_suffix(f".{kind}.jsonl"), 200)
    work(warm_up)
    peak = owned_mib()

    def watch() -> None:
        nonlocal peak
        while True:
            peak = max(peak, owned_mib())
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    started = time.process_time()
    work(path)
    return time.process_time() - started, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, nargs=2, default=[50_000, 500_000])
    parser.add_argument("--pack_strategy", default="best_fit")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    options = parser.parse_args()
    os.environ |= {"GLOG_v": "3", "TOKENIZERS_PARALLELISM": "false", "TQDM_DISABLE": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch) / f"{count}.jsonl" for count in options.records]
        for path, count in zip(paths, options.records):
            write_records(path, count)
        for kind in options.kinds:
            results = []
            for path in paths:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    results.append(process.submit(measure, kind, path, options.pack_strategy).result())
            seconds, peaks = zip(*results)
            figures = {
                "records_ratio": options.records[1] / options.records[0],
                "time_ratio": round(seconds[1] / seconds[0], 2),
                "memory_ratio": round(peaks[1] / peaks[0], 2),
                "seconds": [round(each, 1) for each in seconds],
                "peak_mib": [round(each) for each in peaks],
            }
            print(kind, json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
