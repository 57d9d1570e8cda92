"""The tokenizers that belong to no family, and the choice of a dataset's tokenizer.

A tokenizer's constructor only checks its keys. Its `load` method returns a transformers tokenizer.
"""

import json
from pathlib import Path
from typing import Any, Literal

from mindtrain import hub, registry
from mindtrain.config.schema import Component, with_default_type
from mindtrain.data.source import DataSource
from mindtrain.data.tokenizers.folders import loadable
from mindtrain.data.tokenizers.keys import chat_template_from, require_tokens
from mindtrain.data.tokenizers.new_tokens import WithNewTokens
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
    maker = registry.build("tokenizer", Component(**with_default_type(keys or {}, default_type)), key, source=source)
    return WithNewTokens(maker, source.new_tokens, key) if source.new_tokens else maker


def added_around_text(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the tokens that a tokenizer puts before a text, and those that it puts after one."""
    whole, bare = (list(tokenizer("a", add_special_tokens=adds)["input_ids"]) for adds in (True, False))
    start = next((start for start in range(len(whole)) if whole[start : start + len(bare)] == bare), 0)
    return whole[:start], whole[start + len(bare) :]


def leading_ids(tokenizer: Any) -> list[int]:
    """Return the tokens that every text starts with: usually BOS or none, but GLM-4 has two."""
    before, _ = added_around_text(tokenizer)
    # Some of MindFormers' classes add BOS even when they are asked for no special token.
    return before or [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]


def leading_text(tokenizer: Any) -> str:
    return "".join(tokenizer.convert_ids_to_tokens(leading_ids(tokenizer)))


def leading_in_jinja(tokenizer: Any) -> str:
    """Return an expression for `leading_text`, for a chat template."""
    text = leading_text(tokenizer)
    return "bos_token" if text == tokenizer.bos_token else json.dumps(text, ensure_ascii=False)


@registry.register("tokenizer")
class AutoTokenizer:
    """The tokenizer that is saved in a Hugging Face folder.

    Where transformers has no class for a family's tokenizer, the class that the family registers loads the folder.
    It does so by defining the static methods `is_saved_in(folder)` and `from_saved(folder, arguments)`.

    Args:
        pretrained_model_dir: The tokenizer's folder or hub name. Unset, it is the recipe's.
        trust_remote_code: Lets the tokenizer run the Python code in its folder. Unset, the recipe's key decides.
        padding_side: Rows are always padded on the right.
        chat_template: A Jinja chat template, or a file of one, in place of the tokenizer's own.
        eos_token: The token that ends a text, in place of the tokenizer's own. It must be in the vocabulary.
    """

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
        """The settings that the recipe overrides, as they are written there."""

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
        arguments = self.arguments()
        if self.special_tokens:
            # The tokens are checked against an unchanged tokenizer, because loading one with a new token adds it.
            require_tokens(self.special_tokens, self.load_folder(folder, {}).get_vocab())
        return self.load_folder(folder, arguments)

    def load_folder(self, folder: Path, arguments: dict[str, str]) -> Any:
        if not any(
            file for pattern in ("tokenizer*", "vocab*", "*.model", "*.tiktoken") for file in folder.glob(pattern)
        ):
            raise MissingInput(f"pretrained_model_dir: {folder} has no tokenizer files.")

        import transformers

        try:
            for family in registry.registered("tokenizer").values():
                if hasattr(family, "is_saved_in") and family.is_saved_in(folder):
                    return family.from_saved(folder, arguments)  # type: ignore[attr-defined]
            with loadable(folder) as files:
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    files, trust_remote_code=self.trusts_code, **arguments
                )
            tokenizer.name_or_path = tokenizer.init_kwargs["name_or_path"] = str(folder)
            return tokenizer
        except Exception as error:
            raise InputError(f"pretrained_model_dir: cannot load the tokenizer in {folder}: {error}") from None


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
