"""PanGu-alpha's tokenizer as a transformers class. pangu.py says how it splits a text."""

from pathlib import Path
from typing import Any

import sentencepiece
import transformers

from mindtrain.data.tokenizers.pangu import FROM_SYMBOLS, VOCAB_FILE, spaced_words

_MARKERS = ("<sep>", "<mask>", "<eod>", "<eot>")


class PanguAlphaTokenizer(transformers.PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": VOCAB_FILE}
    model_input_names = ["input_ids", "attention_mask"]

    def __init__(self, vocab_file: str, add_bos_token: bool = False, add_eos_token: bool = False, **keys: Any) -> None:
        self.pieces = sentencepiece.SentencePieceProcessor(model_proto=Path(vocab_file).read_bytes())
        if not self.vocab_size:
            raise ValueError(f"{vocab_file} has no pieces")
        self.add_bos_token, self.add_eos_token = add_bos_token, add_eos_token
        self._ids = {self.pieces.id_to_piece(index): index for index in range(self.vocab_size)}
        usual = {"unk_token": "<unk>", "bos_token": "<s>", "pad_token": "<pad>"}
        usual["eos_token"] = "<eod>" if "<eod>" in self._ids else "</s>"
        defaults: dict[str, Any] = {role: token for role, token in usual.items() if token in self._ids}
        defaults["additional_special_tokens"] = [token for token in _MARKERS if token in self._ids]
        super().__init__(add_bos_token=add_bos_token, add_eos_token=add_eos_token, **defaults | keys)

    @property
    def vocab_size(self) -> int:
        return self.pieces.get_piece_size()

    def get_vocab(self) -> dict[str, int]:
        return self._ids | self.added_tokens_encoder

    def _tokenize(self, text: str) -> list[str]:
        return self.pieces.id_to_piece(self.pieces.encode(spaced_words(text)))

    def _convert_token_to_id(self, token: str) -> int:
        return self._ids.get(token, self.pieces.unk_id())

    def _convert_id_to_token(self, index: int) -> str:
        # A model's table may be padded beyond the vocabulary.
        return self.pieces.id_to_piece(index if index < self.vocab_size else self.pieces.unk_id())

    def _decode(self, token_ids: int | list[int], skip_special_tokens: bool = False, **_: Any) -> str:
        # The base class would put spaces around each special token.
        ids = [token_ids] if isinstance(token_ids, int) else token_ids
        return self.convert_tokens_to_string(self.convert_ids_to_tokens(ids, skip_special_tokens))

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        def spelled(token: str) -> bytes:
            is_byte = self.pieces.is_byte(self._convert_token_to_id(token))
            return bytes.fromhex(token[3:5]) if is_byte else token.encode()

        return b"".join(map(spelled, tokens)).decode(errors="replace").translate(FROM_SYMBOLS)

    def build_inputs_with_special_tokens(self, first: list[int], second: list[int] | None = None) -> list[int]:
        start, end = [self.bos_token_id] * self.add_bos_token, [self.eos_token_id] * self.add_eos_token
        return [token for ids in (first, second) if ids is not None for token in (*start, *ids, *end)]

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        path = Path(save_directory) / "-".join(filter(None, [filename_prefix, VOCAB_FILE]))
        path.write_bytes(self.pieces.serialized_model_proto())
        return (str(path),)
