"""Small files that stand in for a recipe's data, tokenizer and weights. Each is in the real format."""

import base64
import io
import json
import math
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mindtrain.data.mindrecord_writing import write_mindrecords

ROWS, WIDTH = 1024, 33
"""There are rows enough for the largest global batch. They are short, and the run pads them."""
_SENTENCES = [f"The river {number} runs past the old mill, and on to the sea." for number in range(40)]

_QWEN = {"vocab_size": 151936, "rms_norm_eps": 1e-6, "rope_theta": 1e6, "hidden_act": "silu"}
_QWEN3 = _QWEN | {"head_dim": 128, "max_position_embeddings": 40960, "tie_word_embeddings": False}
PUBLISHED: dict[str, dict[str, Any]] = {
    "Qwen2.5-7B": _QWEN | {
        "model_type": "qwen2", "vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944,
        "num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4,
        "max_position_embeddings": 32768, "tie_word_embeddings": False,
    },
    "Qwen3-8B": _QWEN3 | {
        "model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36,
        "num_attention_heads": 32, "num_key_value_heads": 8,
    },
    "Qwen3-32B": _QWEN3 | {
        "model_type": "qwen3", "hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64,
        "num_attention_heads": 64, "num_key_value_heads": 8,
    },
    "Qwen3-30B-A3B": _QWEN3 | {
        "model_type": "qwen3_moe", "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48,
        "num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768, "norm_topk_prob": True, "decoder_sparse_step": 1,
    },
    "GLM-4-9B-0414": {
        "model_type": "glm4", "vocab_size": 151552, "hidden_size": 4096, "intermediate_size": 13696,
        "num_hidden_layers": 40, "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128,
        "attention_bias": True, "partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5, "rope_theta": 10000.0,
        "max_position_embeddings": 32768, "tie_word_embeddings": False,
    },
    "DeepSeek-V3": {
        "model_type": "deepseek_v3", "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
        "num_hidden_layers": 61, "num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536,
        "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "first_k_dense_replace": 3, "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048, "n_group": 8, "topk_group": 4, "norm_topk_prob": True,
        "routed_scaling_factor": 2.5, "scoring_func": "sigmoid", "topk_method": "noaux_tc",
        "num_nextn_predict_layers": 1, "rms_norm_eps": 1e-6, "rope_theta": 10000.0,
        "max_position_embeddings": 163840, "tie_word_embeddings": False,
        "rope_scaling": {
            "type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1,
            "mscale": 1.0, "mscale_all_dim": 1.0,
        },
    },
}  # fmt: skip
"""The sizes in the config.json of each of these models."""


def model_folder(folder: Path, model: str) -> str:
    """Write a config.json, and a tokenizer with one token for each byte."""
    from mindtrain.data import ByteTokenizer

    ByteTokenizer().load().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(PUBLISHED[model]))
    return str(folder)


def sparse_weights(path: Path, shapes: Mapping[str, Sequence[int]]) -> str:
    """Write a safetensors file of zeros at full size. Only its header takes room on the disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)
    return str(path)


def mindrecords(folder: Path, row: Mapping[str, np.ndarray], rows: int = ROWS) -> str:
    schema = {name: {"type": "int32", "shape": [-1]} for name in row}
    folder.mkdir()
    write_mindrecords(folder, "rows", schema, [{name: values.astype(np.int32) for name, values in row.items()}] * rows)
    return str(folder)


def token_row(columns: Sequence[str]) -> dict[str, np.ndarray]:
    """Return one row of these columns. Its ids count up from 1, so it holds every usual separator."""
    ids = np.arange(1, WIDTH + 1)
    special = {"rejected_input_ids": ids[::-1], "position_id": ids - 1, "position_ids": ids - 1, "end_ind": ids[-1:]}
    return {name: np.ones_like(ids) if name.endswith("mask") else special.get(name, ids) for name in columns}


def megatron_files(folder: Path) -> str:
    """Write Megatron-LM's layout: a header, then each sequence's length, its byte offset, and the documents' ends."""
    lengths = np.full(ROWS, WIDTH, "<i4")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, ROWS, ROWS + 1)
    offsets, ends = 2 * WIDTH * np.arange(ROWS, dtype="<i8"), np.arange(ROWS + 1, dtype="<i8")
    folder.mkdir()
    (folder / "corpus.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + ends.tobytes())
    (folder / "corpus.bin").write_bytes(np.tile(np.arange(WIDTH, 0, -1, dtype="<u2"), ROWS).tobytes())
    return str(folder)


def instructions(path: Path) -> str:
    records = [{"instruction": "Say it again.", "input": text, "output": text} for text in _SENTENCES * 5]
    path.write_text(json.dumps(records))
    return str(path)


def pictured_conversations(folder: Path) -> str:
    from PIL import Image

    Image.new("RGB", (32, 32), "red").save(picture := folder / "picture.png")
    turns = [{"from": "user", "value": "<image>What colour is it?"}, {"from": "assistant", "value": "Red."}]
    (path := folder / "pictures.json").write_text(json.dumps([{"image": str(picture), "conversations": turns}] * 16))
    return str(path)


def tokenizer_files(folder: Path, kind: str) -> dict[str, str]:
    """Write the files that a tokenizer of this type reads, and return the keys that name them."""
    import tokenizers

    if kind in ("LlamaTokenizer", "PanguAlphaTokenizer"):
        return {"vocab_file": _sentencepiece(folder / "vocab.model")}
    if kind in ("Llama3Tokenizer", "MllamaTokenizer", "ChatGLM4Tokenizer"):
        ranks = (f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256))
        (path := folder / "tokenizer.model").write_text("".join(ranks))
        return {"vocab_file": str(path)}
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
    if kind == "Qwen2Tokenizer":
        (path := folder / "vocab.json").write_text(json.dumps(vocabulary))
        (merges := folder / "merges.txt").write_text("#version: 0.2\n")
        return {"vocab_file": str(path), "merges_file": str(merges)}
    whole = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    whole.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    whole.add_special_tokens(["<unk>", "<s>", "</s>", "<pad>"])
    whole.save(str(path := folder / "tokenizer.json"))
    return {"vocab_file": str(path)}


def _sentencepiece(path: Path) -> str:
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_SENTENCES),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        user_defined_symbols=["\u2583", "\u2582", "<sep>", "<pad>", "<mask>", "<eod>", "<eot>"],
        minloglevel=2,
    )
    path.write_bytes(model.getvalue())
    return str(path)
