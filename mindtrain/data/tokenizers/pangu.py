"""PanGu-alpha's tokenizer: jieba splits a text into words, and SentencePiece splits each word into pieces.

SentencePiece takes a space as the gap between words, so the text's own spaces and newlines are written as two symbols.
The transformers class is in pangu_transformers.py, which is slow to import and so is imported only to load one.
"""

import functools
import warnings
from pathlib import Path
from typing import Any

from mindtrain import hub, registry
from mindtrain.data.source import DataSource
from mindtrain.data.tokenizers.keys import require_tokens
from mindtrain.errors import InputError, MissingInput

VOCAB_FILE = "vocab.model"
_TO_SYMBOLS = str.maketrans(" \n", "\u2582\u2583")
FROM_SYMBOLS = str.maketrans("\u2582\u2583", " \n", " \u2581")


@functools.cache
def segmenter() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import jieba

    # Left to itself, jieba loads its dictionary from a marshal file in the shared temporary folder.
    words = jieba.Tokenizer()
    words.FREQ, words.total = words.gen_pfdict(words.get_dict_file())
    words.initialized = True
    return words


def spaced_words(text: str) -> str:
    """Return the text as SentencePiece sees it, which is also the form to train a vocabulary on."""
    return " ".join(word.translate(_TO_SYMBOLS) for word in segmenter().cut(text))


@registry.register("tokenizer")
class PanguAlphaTokenizer:
    """Reads PanGu-alpha's `vocab.model`. Any token that a key names must be in it.

    Args:
        vocab_file: The `vocab.model`, or its folder. Unset, it is in `pretrained_model_dir`.
        eos_token: The token that ends a text.
        bos_token: The token that begins a text.
        unk_token: The token that stands for unknown text.
        pad_token: The tokenizer's padding token.
        add_bos_token: Has the tokenizer start each text with `bos_token`.
        add_eos_token: Has the tokenizer end each text with `eos_token`.
    """

    def __init__(
        self,
        source: DataSource,
        vocab_file: str = "",
        eos_token: str | None = None,
        bos_token: str | None = None,
        unk_token: str | None = None,
        pad_token: str | None = None,
        add_bos_token: bool = False,
        add_eos_token: bool = False,
    ) -> None:
        self.vocab_file, self.folder = vocab_file, source.pretrained_model_dir
        named = {"eos_token": eos_token, "bos_token": bos_token, "unk_token": unk_token, "pad_token": pad_token}
        self.tokens: dict[str, Any] = {role: token for role, token in named.items() if token}
        self.adds = (add_bos_token, add_eos_token)

    def load(self) -> Any:
        from mindtrain.data.tokenizers import pangu_transformers

        path = Path(self.vocab_file).expanduser()
        if not self.vocab_file:
            if not self.folder:
                raise MissingInput("vocab_file: PanguAlphaTokenizer needs the path of its vocab.model.")
            path = hub.model_folder(self.folder, hub.TOKENIZER_FILES)
        if not (path := path / VOCAB_FILE if path.is_dir() else path).is_file():
            raise MissingInput(f"vocab_file: there is no file '{path}'.")
        try:
            tokenizer = pangu_transformers.PanguAlphaTokenizer(str(path), *self.adds, **self.tokens)
        except OSError as error:
            raise InputError(f"vocab_file: {path}: {error.strerror}.") from None
        except (RuntimeError, ValueError):
            raise InputError(f"vocab_file: {path} is not a SentencePiece model, such as vocab.model.") from None
        pieces = {token: index for token, index in tokenizer.get_vocab().items() if index < tokenizer.vocab_size}
        require_tokens(self.tokens, pieces)
        return tokenizer

    @staticmethod
    def is_saved_in(folder: Path) -> bool:
        """PanGu-alpha's own folders hold only the vocabulary, with no settings beside it."""
        settings = folder / "tokenizer_config.json"
        return (folder / VOCAB_FILE).is_file() and (not settings.exists() or b"pangu" in settings.read_bytes().lower())

    @staticmethod
    def from_saved(folder: Path, arguments: dict[str, str]) -> Any:
        from mindtrain.data.tokenizers import pangu_transformers

        return pangu_transformers.PanguAlphaTokenizer.from_pretrained(folder, **arguments)
