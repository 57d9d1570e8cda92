"""`AlpacaInstructDataHandler`: instructions and conversations become tokenised samples, or preference pairs."""

import functools
from typing import Any, Literal

from mindtrain.config.schema import Count
from mindtrain.data.cache.cache_keys import key_of_tokenizer
from mindtrain.data.conversations.preferences import PAIRS_OF_MESSAGES
from mindtrain.data.conversations.reading import FORMS_OF_MESSAGES, Reader
from mindtrain.data.digests import digest_of_values
from mindtrain.data.source import DataSource, Records
from mindtrain.data.tables import table_of_blocks
from mindtrain.data.templates.alpaca import AlpacaTemplate
from mindtrain.data.templates.base import TAUGHT_WITH, Template
from mindtrain.data.templates.choosing import TemplateName, template_named
from mindtrain.data.templates.renderer import Renderer
from mindtrain.data.tokenising import Tokeniser
from mindtrain.data.tokenizers.classes import tokenizer_from, tokenizer_keys
from mindtrain.errors import InputError
from mindtrain.registry import register


@register("handler")
class AlpacaInstructDataHandler:
    """Words each record by a template, tokenises it, and marks the tokens that are taught.

    Args:
        seq_length: The most tokens in a sample; a longer one is cut. Unset, it is the model's.
        template: How a record is worded: by MindFormers' `alpaca` prompt, by the tokenizer's `chat` template, as it
            stands (`none`), or in MindRLHF's words for `reward` pairs. `auto` is `chat` if the tokenizer has a chat
            template, and otherwise `alpaca`.
        tokenizer: The [tokenizer](#tokenizers). Unset, it is that of the dataset section.
    """

    def __init__(
        self,
        source: DataSource,
        key_in_recipe: str,
        seq_length: Count | None = None,
        template: TemplateName | Literal["auto"] = "alpaca",
        tokenizer: dict[str, Any] | None = None,
    ) -> None:
        self.teaches = not source.reads_pairs or source.pair_use == "taught"
        if template == "reward" and self.teaches:
            raise InputError(f"{key_in_recipe}.template: 'reward' words pairs for a reward model, and teaches no text.")
        self.source, self.key, self.template_name = source, key_in_recipe, template
        self.seq_length = seq_length or source.seq_length
        self._tokenizer = tokenizer_from(tokenizer, f"{key_in_recipe}.tokenizer", source)
        self._tokenizer_keys = tokenizer_keys(tokenizer, source) or {}

    @functools.cached_property
    def bare_tokenizer(self) -> Any:
        """The tokenizer for records that need no template, because they are tokenised already."""
        return self._tokenizer.load()

    @functools.cached_property
    def template(self) -> Template:
        source, tokenizer = self.source, self.bare_tokenizer
        self._saved_tokenizer_key = key_of_tokenizer(tokenizer)
        name = self.template_name
        if name == "auto":
            name = "chat" if tokenizer.chat_template else "alpaca"
        return template_named(name, tokenizer, self.key, source.conversations, self.teaches)

    @property
    def tokenizer(self) -> Any:
        """The tokenizer that checkpoints and exports save. It records the template that the model was trained with."""
        template, forms = self.template, self.source.summary.forms
        if isinstance(template, AlpacaTemplate):
            of_messages = sum(forms[form] for form in (*FORMS_OF_MESSAGES, *PAIRS_OF_MESSAGES))
            template.remember(2 * of_messages <= forms.total(), bool(self._tokenizer_keys.get("chat_template")))
        else:
            template.remember()
        if len(shared := self.source.summary.system_prompts) == 1 and shared[0]:
            template.tokenizer.init_kwargs[TAUGHT_WITH]["system"] = shared[0]
        return template.tokenizer

    def cache_key(self) -> str:
        source = self.source
        settings = self.template.name, self.seq_length, source.reads_pairs, source.conversations.model_dump_json()
        return digest_of_values(*settings, self._tokenizer_keys, self._saved_tokenizer_key)

    def __call__(self, records: Records) -> Records:
        source, keys = self.source, self.source.conversations
        renderer = Renderer(self.template, keys.special_tokens_in_text, self.seq_length)
        tokeniser = Tokeniser(Reader.ignoring(keys.ignore_fields), renderer, source.reads_pairs, source.pair_use)
        table = table_of_blocks(tokeniser.blocks(records, source))
        source.summary.require_few_dropped(source.key, source.section.max_dropped_share)
        return table
