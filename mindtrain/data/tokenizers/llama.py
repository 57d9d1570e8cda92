"""The tokenizer of Llama 2, Mistral and Mixtral, from a SentencePiece model; and DeepSeek's, from a tokenizer.json."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from mindtrain.data.tokenizers.family import FamilyTokenizer
from mindtrain.errors import InputError
from mindtrain.registry import register

_SPACE = "\u2581"


@register("tokenizer", "LlamaTokenizer", "LlamaTokenizerFast")
class LlamaTokenizer(FamilyTokenizer):
    """Reads a SentencePiece `tokenizer.model`.

    Args:
        legacy: Starts the text after a special token with a space, as the whole text starts. Unset, it does.
        add_prefix_space: Puts a space before a text. Unset, the SentencePiece model decides.
        use_default_system_prompt: Llama 2's stock system prompt is never added.
    """

    file_name = "tokenizer.model"
    usual_tokens = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    placeholders = {"unk_token": "<unk>"}
    adds_bos = True

    def __init__(
        self,
        *arguments: Any,
        legacy: bool | None = None,
        add_prefix_space: bool | None = None,
        use_default_system_prompt: Literal[False] = False,
        **shared: Any,
    ) -> None:
        super().__init__(*arguments, **shared)
        self.legacy, self.add_prefix_space = legacy, add_prefix_space
        self.conversion_keys = {"legacy": legacy, "add_prefix_space": add_prefix_space}

    def read_vocabulary(self, path: Path) -> tokenizers.Tokenizer:
        backend, rules = _convert(path, self.file_key)
        # transformers' own converter assumes Llama 2's rules for spaces. These are read from the file.
        adds_space = rules.add_dummy_prefix if self.add_prefix_space is None else self.add_prefix_space
        steps = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
        if rules.remove_extra_whitespaces:
            steps += [normalizers.Replace(tokenizers.Regex(r"\A +| +\z| +(?= )"), "")]
        if self.legacy is False:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first" if adds_space else "never", split=False)
        else:
            steps += [normalizers.Prepend(_SPACE)] * adds_space + [normalizers.Replace(" ", _SPACE)]
        backend.normalizer = normalizers.Sequence(steps)
        undoing = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(undoing + [decoders.Strip(" ", left=1)] * adds_space)
        return backend


def _convert(path: Path, key: str) -> tuple[tokenizers.Tokenizer, Any]:
    """Return a SentencePiece model's pieces as a tokenizer, and the model's rules for normalising a text."""
    import sentencepiece
    from transformers.convert_slow_tokenizer import SpmConverter

    class Converter(SpmConverter):
        handle_byte_fallback = True

    try:
        if not sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes()).get_piece_size():
            raise ValueError("it has no pieces")
        converter = Converter(SimpleNamespace(vocab_file=str(path)))
        return converter.tokenizer(converter.proto), converter.proto.normalizer_spec
    except OSError as error:
        raise InputError(f"{key}: cannot read {path}: {error.strerror}.") from None
    except Exception:
        raise InputError(
            f"{key}: {path} is not a SentencePiece model of the BPE or unigram kind. "
            "Llama 3's tokenizer.model is read by Llama3Tokenizer."
        ) from None
