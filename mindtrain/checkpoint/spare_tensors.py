"""Tensors that a model has no place for. Only those that cannot change what it computes may be left unread."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mindtrain.checkpoint.sources import some_of
from mindtrain.checkpoint.tensor_file import StoredTensor
from mindtrain.errors import InputError
from mindtrain.models.base import SETTINGS_KEY, Model

_OPTIMISER_STATE = r"(adam_[mv]|accu_grads|moment[12]|fp32|(max_)?exp_avg(_sq)?|pma_weight_\w+)\..*"
_PROGRESS = (
    r"epoch_num|step_num|global_step|global_batch_size|loss_scale|scale_sense|learning_rate|beta[12]_power|random_op"
    r"|current_iterator_step|last_overflow_iterator_step|__exception_save__"
)
_STATISTICS = r".*(fi_accu|expert_load(_history(_cnt)?)?|num_tokens_per_expert|max_logits_val|_device_local_loss)"
_CACHES = r".*((key|value)_(cache|past)|mask_cache|cross_init_tensor|cross_attention_states)"
# transformers works these out from the config, whatever the file holds.
_BUFFERS = r".*(inv_freq|rotary_emb\.(cos|sin)_cached|\.attn\.(masked_)?bias)"
NOT_A_WEIGHT = re.compile("|".join([_OPTIMISER_STATE, _PROGRESS, _STATISTICS, _CACHES, _BUFFERS]))

_ROWS_COMPARED = 1024


def refuse_spare(model: Model, spare: Mapping[str, StoredTensor], embedding: StoredTensor | None, where: Path) -> None:
    """Refuse the tensors of someone else's files that no weight reads, unless the model is the same without them."""
    dispensable = model.weight_table.dispensable(spare)
    names = [
        name
        for name in spare
        if name not in dispensable
        if not NOT_A_WEIGHT.fullmatch(name) and not any(pattern.search(name) for pattern in model.ignored_tensors)
    ]
    heads = [name for name in names if name in model.weight_table.head_names]
    if unknown := [name for name in names if name not in heads]:
        raise InputError(
            f"{where} holds {len(unknown)} tensor(s) that the model has no place for: {some_of(unknown)}. "
            f"Check that {SETTINGS_KEY} describes these weights, and that they are not quantised. "
            f"To do without those tensors, match them in {SETTINGS_KEY}.ignore_tensors."
        )
    if "head.weight" in model.replaced_weights:
        return
    for name in heads:
        if embedding is None or not _are_equal(spare[name], embedding):
            untie = f"To use that head, set {SETTINGS_KEY}.tie_word_embeddings to False. "
            raise InputError(
                f"tie_word_embeddings: the model's head is its embedding, but {where} holds a {name} that differs. "
                f"{untie * model.weight_table.can_untie_head}To use the embedding, add {name} to "
                f"{SETTINGS_KEY}.ignore_tensors."
            )


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    if first.shape != second.shape:
        return False
    blocks = ([slice(start, start + _ROWS_COMPARED)] for start in range(0, first.shape[0], _ROWS_COMPARED))
    return all(np.array_equal(first.read(block), second.read(block)) for block in blocks)
