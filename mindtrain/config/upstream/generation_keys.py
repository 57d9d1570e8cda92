"""The keys of generation that MindFormers, or the transformers configs that its recipes copy, have besides ours."""

from mindtrain.config.upstream.pending import Pending, each, unless, when_set

WITHOUT_EFFECT = {
    "model_config.length_penalty": "Only matters in a beam search.",
    "model_config.renormalize_logits": "Probabilities are always normalised after the filters.",
    **each(
        "`predictions.jsonl` always has the same fields.",
        "model_config",
        "output_scores",
        "output_logits",
        "return_dict_in_generate",
    ),
}

_BEAMS = unless(1, feature="beam search")
_LEAST_LENGTH = unless(0, feature="a least length for an answer")

PENDING: dict[str, Pending] = {
    "model_config.num_beams": _BEAMS,
    "model_config.num_beam_groups": _BEAMS,
    "model_config.min_length": _LEAST_LENGTH,
    "model_config.min_new_tokens": _LEAST_LENGTH,
    "model_config.num_return_sequences": unless(1, feature="more than one answer to a prompt"),
    "model_config.no_repeat_ngram_size": unless(0, feature="forbidding repeated n-grams"),
    "model_config.typical_p": unless(1, 1.0, feature="typical sampling"),
    "model_config.encoder_repetition_penalty": unless(1, 1.0, feature="favouring the prompt's tokens"),
    "model_config.parallel_decoding": when_set("speculative decoding"),
}
