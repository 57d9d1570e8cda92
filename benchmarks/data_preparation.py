"""Times a first and a second start on chat records, against `datasets.map` with `apply_chat_template`.

    python benchmarks/data_preparation.py [--records 500000] [--tokenizer HuggingFaceTB/SmolLM2-135M-Instruct]

Each way runs in a fresh process on all usable cores, and its caches start empty. Time is wall time after the imports,
and includes loading the tokenizer. The records are random sentences from a word list that a model wrote.
"""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import xxhash

SEQ_LENGTH = 2048
WORDS = (
    "the of and to a in is that it for you with as on are this be can or by from at an have not which your will more "
    "when each how what why first then because however example function value number system water energy history "
    "language river market recipe garden planet theory village engine protein contract melody harbour temperature "
    "explain compare describe improve measure remember calculate translate summarise carefully usually roughly "
    "important different simple ancient renewable statistical unexpected photosynthesis infrastructure 12 365 2048 "
    "3.14 Python Lisbon Darwin café naïve 春天"
)


def write_records(path: Path, count: int) -> None:
    """A record has one to three exchanges, and about 300 tokens on average."""
    rng, words = random.Random(0), WORDS.split()
    weights = [1 / (rank + 5) for rank in range(len(words))]
    sentences = [" ".join(rng.choices(words, weights, k=rng.randint(5, 20))).capitalize() + "." for _ in range(100_000)]

    def message(role: str, most_sentences: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choices(sentences, k=rng.randint(1, most_sentences)))}

    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            messages = [message("system", 2)] if rng.random() < 0.3 else []
            for _ in range(rng.choice([1, 1, 1, 2, 3])):
                messages += [message("user", 3), message("assistant", 14)]
            file.write(json.dumps({"messages": messages}, ensure_ascii=False) + "\n")


def digest_of(rows: Iterable[np.ndarray]) -> str:
    digest = xxhash.xxh3_128()
    for ids in rows:
        digest.update(np.append(ids, -1).astype("<i4").data)
    return digest.hexdigest()


def with_datasets(path: Path, tokenizer_folder: str, batched: bool) -> tuple[float, str]:
    import datasets
    from transformers import AutoTokenizer

    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    with tempfile.TemporaryDirectory(dir=path.parent) as cache:
        started = time.perf_counter()
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
        table = datasets.load_dataset("json", data_files=str(path), split="train", cache_dir=cache).map(
            lambda messages: {"input_ids": tokenizer.apply_chat_template(messages, return_dict=False)},
            input_columns="messages",
            remove_columns="messages",
            batched=batched,
            num_proc=len(os.sched_getaffinity(0)),
        )
        seconds = time.perf_counter() - started
        return seconds, digest_of(ids for rows in table.with_format("numpy").iter(1000) for ids in rows["input_ids"])


def with_mindtrain(path: Path, tokenizer_folder: str) -> tuple[float, str]:
    from transformers import AutoTokenizer  # noqa: F401

    from mindtrain import load_recipe
    from mindtrain.training.job import prepare_job

    tokenizer = {"pretrained_model_dir": tokenizer_folder}
    handler = {"type": "AlpacaInstructDataHandler", "template": "chat", "tokenizer": tokenizer}
    loader = {"type": "HFDataLoader", "path": "json", "data_files": str(path), "handler": [handler]}
    overrides = {
        "train_dataset": {"data_loader": loader},
        "model.model_config.seq_length": SEQ_LENGTH,
        "model.model_config.vocab_size": 2**18,
        "do_eval": False,
    }
    started = time.perf_counter()
    job = prepare_job(load_recipe("quickstart", overrides), 1)
    job.require_everything()
    dataset = job.datasets["train_dataset"]
    dataset.fingerprint()
    seconds = time.perf_counter() - started
    return seconds, digest_of(dataset.sample(row).input_ids for row in range(len(dataset)))


def in_a_fresh_process(work: Callable[..., tuple[float, str]], *arguments: object) -> tuple[float, str]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def main() -> None:
    from mindtrain import hub

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=500_000)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    tokenizer = str(hub.model_folder(options.tokenizer, hub.TOKENIZER_FILES))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"GLOG_v": "3", "TOKENIZERS_PARALLELISM": "false", "TQDM_DISABLE": "1", "USE_TORCH": "0"}
        os.environ["XDG_CACHE_HOME"] = scratch
        write_records(path := Path(scratch) / "chats.jsonl", options.records)
        results = {
            "map": in_a_fresh_process(with_datasets, path, tokenizer, False),
            "batched_map": in_a_fresh_process(with_datasets, path, tokenizer, True),
            "first_start": in_a_fresh_process(with_mindtrain, path, tokenizer),
            "second_start": in_a_fresh_process(with_mindtrain, path, tokenizer),
        }
        seconds = {name: result[0] for name, result in results.items()}
        faster_map = min(seconds["map"], seconds["batched_map"])
        figures = {
            "records": options.records,
            "file_mib": round(path.stat().st_size / 2**20),
            "cache_mib": round(sum(entry.stat().st_size for entry in Path(scratch).rglob("*.rows")) / 2**20),
            "cores": len(os.sched_getaffinity(0)),
            "seconds": {name: round(each, 2) for name, each in seconds.items()},
            "first_start_over_faster_map": round(seconds["first_start"] / faster_map, 3),
            "second_start_over_faster_map": round(seconds["second_start"] / faster_map, 3),
            "second_start_over_first": round(seconds["second_start"] / seconds["first_start"], 3),
            "ids_are_equal": len({digest for _, digest in results.values()}) == 1,
        }
    print(json.dumps(figures, indent=2))
    if not figures["ids_are_equal"]:
        raise SystemExit("The ids differ.")


if __name__ == "__main__":
    main()
