"""The keys of `model_config` that say how text is generated. Training never reads them."""

from mindtrain.config.schema import Count, Fraction, Index, Positive, Section


class GenerationKeys(Section):
    use_past: bool = True
    """Keeps a KV cache. False reads the whole text again for each new token."""
    block_size: Count = 16
    """The tokens in a block of the KV cache. It matters only with `num_blocks`."""
    num_blocks: Count | None = None
    """Limits the KV cache to `block_size` x this many tokens, shared equally by a batch's prompts."""
    max_decode_length: Count | None = None
    """The most tokens in a prompt and its answer together. `max_length` sets it too."""
    max_new_tokens: Count | None = None
    """The most tokens in an answer. Unset, it is 256 unless `max_decode_length` is set."""
    do_sample: bool = False
    """Draws each token at random by its probability. False takes the likeliest."""
    temperature: Positive = 1.0
    """In sampling, divides the logits, so that a lower value gives less varied answers."""
    top_k: Index = 0
    """Samples among only this many likeliest tokens; 0 is all."""
    top_p: Fraction = 1.0
    """Samples among the likeliest tokens whose probabilities add up to this; 0 takes only the likeliest."""
    repetition_penalty: Positive = 1.0
    """Above 1, makes the tokens that are already in the text less likely."""
    eos_token_id: Index | list[Index] | None = None
    """The tokens that end an answer, besides the tokenizer's and the template's."""
