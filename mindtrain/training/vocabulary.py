"""What a job learns from other files than its model's before that is built: an imported adapter, and new tokens."""

from dataclasses import replace
from typing import Any

from mindtrain import registry
from mindtrain.checkpoint.peft_folder import read_peft_folder
from mindtrain.config.schema import Component
from mindtrain.config.sections import Dataset, Recipe
from mindtrain.data.source import DataSource
from mindtrain.data.tokenizers.classes import tokenizer_from
from mindtrain.data.tokenizers.new_tokens import add_new_tokens
from mindtrain.errors import InputError
from mindtrain.models.adaptation import Vocabulary
from mindtrain.models.selection import ModelChoice


def with_adapter_and_tokens(recipe: Recipe, choice: ModelChoice) -> ModelChoice:
    """Return the choice with its vocabulary grown as far as those need."""
    name = recipe.pet_config and recipe.pet_config.adapter_dir
    adapter = read_peft_folder(name) if name else None
    choice, config = replace(choice, adapter=adapter), choice.config
    ids, size = (adapter.token_ids, adapter.vocab_size) if adapter else ((), 0)
    tokens: dict[str, int] = {}
    if recipe.new_tokens:
        tokens, length = _ids_of_new_tokens(recipe, choice)
        own = tuple(sorted({*tokens.values(), *range(config.vocab_size, length)}))
        if ids and ids != own:
            raise InputError("new_tokens: the adapter in pet_config.adapter_dir has rows for other tokens than these.")
        ids, size = own, max(size, length)
    if choice.model_class.takes_images:
        if ids:
            raise InputError("new_tokens: the ids after this model's vocabulary are taken by its image tokens.")
        return choice
    unties = bool(adapter and adapter.unties and getattr(config, "tie_word_embeddings", False))
    changes: dict[str, Any] = {"vocab_size": size} if size > config.vocab_size else {}
    vocabulary = Vocabulary(new_ids=ids, base_size=config.vocab_size if changes else None, unties=unties)
    config = config.model_copy(update=changes | ({"tie_word_embeddings": False} if unties else {}))
    return replace(choice, config=config, vocabulary=vocabulary, new_tokens=tokens)


def tokenizer_settings(recipe: Recipe, choice: ModelChoice | None) -> dict[str, Any]:
    """Return the fields of a `DataSource` that say how text is tokenised. An adapter's own tokenizer comes first."""
    adapter = choice and choice.adapter
    return {
        "pretrained_model_dir": str(adapter.folder)
        if adapter and adapter.has_tokenizer
        else recipe.pretrained_model_dir,
        "trust_remote_code": recipe.trust_remote_code,
        "new_tokens": choice.new_tokens if choice else {},
    }


def _ids_of_new_tokens(recipe: Recipe, choice: ModelChoice) -> tuple[dict[str, int], int]:
    """Return them, and the tokenizer's length once it has them. It is the first that the recipe's data names."""
    section = recipe.train_dataset or recipe.eval_dataset or Dataset(data_loader=Component(type="MindDataset"))
    loader = section.data_loader.options
    owners = [*(each for each in loader.get("handler") or () if isinstance(each, dict)), loader]
    of_processor = registry.build("processor", recipe.processor, "processor").tokenizer_keys
    keys = next(filter(None, [*(owner.get("tokenizer") for owner in owners), section.tokenizer, of_processor]), None)
    source = DataSource("train_dataset", section, 0, model=choice.config, **tokenizer_settings(recipe, choice))
    tokenizer = tokenizer_from(keys, "train_dataset.tokenizer", source).load()
    return add_new_tokens(tokenizer, recipe.new_tokens), len(tokenizer)
