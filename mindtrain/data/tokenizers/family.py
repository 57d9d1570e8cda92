"""What the tokenizers of all families share: their keys, where their files are found, and their special tokens.

A family only says how its own vocabulary file becomes a `tokenizers.Tokenizer`. That is wrapped in transformers'
generic class, so checkpoints and exports carry a tokenizer.json that needs no code of the family's.
"""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import tokenizers

from mindtrain import hub
from mindtrain.config.schema import Count
from mindtrain.data.source import DataSource
from mindtrain.data.tokenizers.classes import AutoTokenizer, added_around_text
from mindtrain.data.tokenizers.folders import SETTINGS_FILE
from mindtrain.data.tokenizers.keys import require_tokens
from mindtrain.errors import InputError, MissingInput

logger = logging.getLogger(__name__)

WHOLE_FILE = "tokenizer.json"


class FamilyTokenizer(AutoTokenizer):
    """Loads `tokenizer_file`, or else `vocab_file`, or else the tokenizer in `pretrained_model_dir`.

    Args:
        vocab_file: The family's vocabulary file, such as `tokenizer.model`, or a folder that has it.
        tokenizer_file: A `tokenizer.json`. It wins over `vocab_file`.
        bos_token: The token that begins a text. It must be in the vocabulary.
        unk_token: The token that stands for unknown text. It must be in the vocabulary.
        pad_token: The tokenizer's padding token, which must be in the vocabulary. Rows are filled with `pad_token_id`.
        add_bos_token: Starts each text with `bos_token`; a chat template decides that for itself. Unset, it is as the
            family does.
        add_eos_token: Has the saved tokenizer end each text with `eos_token`. A template ends its own answers either
            way.
        model_max_length: The longest text that the saved tokenizer states. Only `seq_length` limits a row.
        errors: Bytes that are not valid UTF-8 are always decoded as a replacement character.
        clean_up_tokenization_spaces: Spaces before punctuation are never removed in decoding.
        split_special_tokens: Only False is accepted; `conversations.special_tokens_in_text` says how such tokens are
            read.
    """

    file_name: ClassVar[str]
    """The usual name of the family's `vocab_file`."""
    usual_tokens: ClassVar[dict[str, str]] = {}
    """The special tokens of a vocabulary that comes with no settings. Each is used only if the vocabulary has it."""
    placeholders: ClassVar[dict[str, str]] = {}
    """Tokens that MindFormers' recipes name although the family's vocabulary may lack them."""
    adds_bos: ClassVar[bool | None] = None
    """Whether such a vocabulary starts each text with BOS. With None, the file decides."""

    def __init__(
        self,
        source: DataSource,
        vocab_file: str = "",
        tokenizer_file: str = "",
        bos_token: str | None = None,
        unk_token: str | None = None,
        pad_token: str | None = None,
        add_bos_token: bool | None = None,
        add_eos_token: bool | None = None,
        model_max_length: Count | None = None,
        errors: Literal["replace"] = "replace",
        clean_up_tokenization_spaces: Literal[False] = False,
        split_special_tokens: Literal[False] = False,
        **shared: Any,
    ) -> None:
        super().__init__(source, **shared)
        self.file = tokenizer_file or vocab_file
        self.file_key = "tokenizer.tokenizer_file" if tokenizer_file else "tokenizer.vocab_file"
        self.is_whole_file = bool(tokenizer_file)
        named = {"bos_token": bos_token, "unk_token": unk_token, "pad_token": pad_token}
        self.changes |= {role: token for role, token in named.items() if token}
        self.add_bos_token, self.add_eos_token, self.model_max_length = add_bos_token, add_eos_token, model_max_length
        self.conversion_keys: dict[str, Any] = {}
        """The family's keys that only `read_vocabulary` reads. Each is None unless the recipe gives it."""

    def read_vocabulary(self, path: Path) -> tokenizers.Tokenizer:
        """Convert the family's `vocab_file`, with its special tokens added."""
        raise NotImplementedError

    def names_whole_file(self, path: Path) -> bool:
        """Whether `path` is in the format of tokenizer.json, and not in the family's own."""
        return self.is_whole_file or path.suffix == ".json"

    def load(self) -> Any:
        path, adds_bos = self._find(), self.add_bos_token
        if path.is_dir() or self.names_whole_file(path):
            self._refuse_conversion_keys(path)
        if path.is_dir():
            tokenizer = self._with_settings(path)
        else:
            backend = (
                read_whole_file(path, self.file_key) if self.names_whole_file(path) else self.read_vocabulary(path)
            )
            tokenizer = wrapped(backend, self.usual_tokens)
            has_bos = tokenizer.bos_token or "bos_token" in self.changes
            adds_bos = self.adds_bos if adds_bos is None and has_bos else adds_bos
        self._apply_changes(tokenizer)
        if adds_bos is not None or self.add_eos_token is not None:
            self._set_ends(tokenizer, adds_bos, self.add_eos_token)
        return tokenizer

    def _find(self) -> Path:
        """Return a folder that transformers can load, or a vocabulary file."""
        if self.file:
            if not (path := Path(self.file).expanduser()).exists():
                raise MissingInput(f"{self.file_key}: there is no file or folder '{self.file}'.")
        elif self.name:
            path = hub.model_folder(self.name, hub.TOKENIZER_FILES + hub.CODE_FILES * self.trusts_code)
        else:
            raise MissingInput(
                f"{self.file_key}: name the tokenizer's {self.file_name}, or a pretrained_model_dir that has it."
            )
        if path.is_file():
            return path.parent if path.name == WHOLE_FILE and path.with_name(SETTINGS_FILE).is_file() else path
        bare = (path / name for name in (WHOLE_FILE, self.file_name) if not (path / SETTINGS_FILE).is_file())
        return next(filter(Path.is_file, bare), path)

    def _refuse_conversion_keys(self, path: Path) -> None:
        """A finished tokenizer is not converted again, so these keys may only repeat what its settings say."""
        settings = settings_in(path) if path.is_dir() else {}
        for name, value in self.conversion_keys.items():
            if value not in (None, settings.get(name)):
                raise InputError(
                    f"tokenizer.{name}: it says how {self.file_name} is read, but {path} has a finished tokenizer. "
                    f"Remove the key, or give {self.file_name} as vocab_file."
                )

    def _with_settings(self, folder: Path) -> Any:
        try:
            return self.load_folder(folder, {})
        except InputError as error:
            key = self.file_key if self.file else "pretrained_model_dir"
            raise type(error)(str(error).replace("pretrained_model_dir", key, 1)) from None

    def _apply_changes(self, tokenizer: Any) -> None:
        changes, vocabulary = self.arguments(), tokenizer.get_vocab()
        for role, token in self.placeholders.items():
            if changes.get(role) == token and token not in vocabulary:
                logger.warning(f"tokenizer.{role}: the vocabulary has no '{token}', and needs none. It is left out.")
                del changes[role]
        tokens = {role: token for role, token in changes.items() if role != "chat_template"}
        require_tokens(tokens, vocabulary)
        tokenizer.add_special_tokens(tokens)
        tokenizer.chat_template = changes.get("chat_template", tokenizer.chat_template)
        tokenizer.model_max_length = self.model_max_length or tokenizer.model_max_length

    @staticmethod
    def _set_ends(tokenizer: Any, adds_bos: bool | None, adds_eos: bool | None) -> None:
        """Settle what goes before and after a text. With None, that end stays as it is."""
        ends = list(added_around_text(tokenizer))
        for side, (role, adds) in enumerate((("bos_token", adds_bos), ("eos_token", adds_eos))):
            if adds and getattr(tokenizer, role) is None:
                raise InputError(f"tokenizer.add_{role}: the tokenizer has no {role} to add. Name one.")
            if adds is not None:
                ends[side] = [getattr(tokenizer, f"{role}_id")] * adds
                if hasattr(tokenizer, f"add_{role}"):
                    # Such a class rebuilds its ends from this setting whenever it is loaded.
                    setattr(tokenizer, f"add_{role}", adds)
        if tokenizer.is_fast:
            surround(tokenizer.backend_tokenizer, *map(tokenizer.convert_ids_to_tokens, ends))


def surround(backend: tokenizers.Tokenizer, before: Sequence[str], after: Sequence[str] = ()) -> None:
    """Make a tokenizer put these tokens around each text."""
    # The tokens go by their ids, because the template's own syntax would misread a colon or a space in one.
    ids = {token: backend.token_to_id(token) for token in (*before, *after)}
    start, end = ([f"id{ids[token]}" for token in tokens] for tokens in (before, after))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*start, "$A", *end],
        pair=[*start, "$A", *end, *start, "$B", *end],
        special_tokens=[{"id": f"id{index}", "ids": [index], "tokens": [token]} for token, index in ids.items()],
    )


def read_whole_file(path: Path, key: str) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:
        raise InputError(f"{key}: {path} is not a {WHOLE_FILE}: {error}") from None


def wrapped(backend: tokenizers.Tokenizer, tokens: dict[str, str]) -> Any:
    """Return a transformers tokenizer, which has those of these special tokens that are in the vocabulary."""
    import transformers

    splitting = json.loads(backend.pre_tokenizer.__getstate__()) if backend.pre_tokenizer else {}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=["input_ids", "attention_mask"],
        # The generic class overwrites the vocabulary's own value with this key's.
        add_prefix_space=bool(splitting.get("add_prefix_space")),
        **{role: token for role, token in tokens.items() if backend.token_to_id(token) is not None},
    )


def settings_in(folder: Path) -> dict[str, Any]:
    """Return a folder's tokenizer_config.json, or nothing if it has none."""
    try:
        return dict(json.loads((folder / SETTINGS_FILE).read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError):
        raise InputError(f"tokenizer: {folder / SETTINGS_FILE} is damaged.") from None
