"""Tokenizers. Building one only checks its keys; `load` returns a transformers tokenizer."""

from pathlib import Path
from typing import Any, Literal

from mindtrain import hub, registry
from mindtrain.config.schema import Component
from mindtrain.data.source import DataSource
from mindtrain.data.tokenizers.folders import loadable
from mindtrain.data.tokenizers.keys import chat_template_from, require_tokens
from mindtrain.errors import InputError, MissingInput


def tokenizer_keys(own_keys: dict[str, Any] | None, source: DataSource) -> dict[str, Any] | None:
    """Return a handler's or loader's own tokenizer keys, or those of its dataset section if it has none."""
    return source.section.tokenizer if own_keys is None else own_keys


def tokenizer_from(
    own_keys: dict[str, Any] | None, key: str, source: DataSource, default_type: str = "AutoTokenizer"
) -> Any:
    """Build the tokenizer that `tokenizer_keys` chooses. `key` is where `own_keys` stand in the recipe."""
    keys = tokenizer_keys(own_keys, source)
    key = key if keys is own_keys else f"{source.key}.tokenizer"
    return registry.build("tokenizer", Component(**{"type": default_type, **(keys or {})}), key, source=source)


def leading_ids(tokenizer: Any) -> list[int]:
    """Return the BOS token, if the tokenizer puts one before a text."""
    return [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]


@registry.register("tokenizer")
class AutoTokenizer:
    def __init__(
        self,
        source: DataSource,
        pretrained_model_dir: str = "",
        trust_remote_code: bool | None = None,
        padding_side: Literal["right"] = "right",
        chat_template: str | None = None,
        eos_token: str | None = None,
    ) -> None:
        self.name = pretrained_model_dir or source.pretrained_model_dir
        self.trusts_code = source.trust_remote_code if trust_remote_code is None else trust_remote_code
        self.changes = {
            name: value for name, value in (("chat_template", chat_template), ("eos_token", eos_token)) if value
        }
        """What the recipe changes, as it is written there."""

    @property
    def special_tokens(self) -> dict[str, str]:
        return {role: token for role, token in self.changes.items() if role != "chat_template"}

    def arguments(self) -> dict[str, str]:
        """Return the changes as transformers takes them, with a template's file read."""
        template = self.changes.get("chat_template")
        return self.special_tokens | ({"chat_template": chat_template_from(template)} if template else {})

    def load(self) -> Any:
        if not self.name:
            raise MissingInput("pretrained_model_dir: text must be tokenised, so name a folder that has a tokenizer.")
        folder = hub.model_folder(self.name, hub.TOKENIZER_FILES + hub.CODE_FILES * self.trusts_code)
        if not any(
            file for pattern in ("tokenizer*", "vocab*", "*.model", "*.tiktoken") for file in folder.glob(pattern)
        ):
            raise MissingInput(f"pretrained_model_dir: {folder} has no tokenizer files.")
        arguments = self.arguments()
        if self.special_tokens:
            # Once it is loaded with a token, a tokenizer has that token.
            require_tokens(self.special_tokens, self._from_folder(folder, {}).get_vocab())
        return self._from_folder(folder, arguments)

    def _from_folder(self, folder: Path, arguments: dict[str, str]) -> Any:
        import transformers

        try:
            if _is_pangu(folder):
                from mindtrain.data.tokenizers import pangu

                return pangu.PanguAlphaTokenizer.from_pretrained(folder, **arguments)
            with loadable(folder) as files:
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    files, trust_remote_code=self.trusts_code, **arguments
                )
            tokenizer.name_or_path = tokenizer.init_kwargs["name_or_path"] = str(folder)
            return tokenizer
        except Exception as error:
            raise InputError(f"pretrained_model_dir: cannot load the tokenizer in {folder}: {error}") from None


def _is_pangu(folder: Path) -> bool:
    """transformers has no class for it. Upstream's folders have the vocabulary alone."""
    settings = folder / "tokenizer_config.json"
    return (folder / "vocab.model").is_file() and (not settings.exists() or b"pangu" in settings.read_bytes().lower())


@registry.register("tokenizer")
class PanguAlphaTokenizer:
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
        from mindtrain.data.tokenizers import pangu

        path = Path(self.vocab_file).expanduser()
        if not self.vocab_file:
            if not self.folder:
                raise MissingInput("vocab_file: PanguAlphaTokenizer needs the path of its vocab.model.")
            path = hub.model_folder(self.folder, hub.TOKENIZER_FILES)
        if not (path := path / pangu.VOCAB_FILE if path.is_dir() else path).is_file():
            raise MissingInput(f"vocab_file: there is no file '{path}'.")
        try:
            tokenizer = pangu.PanguAlphaTokenizer(str(path), *self.adds, **self.tokens)
        except OSError as error:
            raise InputError(f"vocab_file: {path}: {error.strerror}.") from None
        except (RuntimeError, ValueError):
            raise InputError(f"vocab_file: {path} is not a SentencePiece model, such as vocab.model.") from None
        pieces = {token: index for token, index in tokenizer.get_vocab().items() if index < tokenizer.vocab_size}
        require_tokens(self.tokens, pieces)
        return tokenizer


@registry.register("tokenizer")
class ByteTokenizer:
    """One token for each UTF-8 byte, and four for marking turns: 260 in all. It needs no files."""

    def load(self) -> Any:
        import tokenizers
        import transformers

        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        backend = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens(["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"])
        template = (
            "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
            "{% if add_generation_prompt %}<|assistant|>{% endif %}"
        )
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, eos_token="<|end|>", chat_template=template
        )
