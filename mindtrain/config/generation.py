"""The keys of `model_config` that say how text is generated. Training never reads them."""

from mindtrain.config.schema import Count, Fraction, Index, Positive, Section


class GenerationKeys(Section):
    use_past: bool = True
    """Whether to keep a KV cache."""
    block_size: Count = 16
    num_blocks: Count | None = None
    """The cache holds block_size x num_blocks tokens, shared equally by a batch's prompts."""
    max_decode_length: Count | None = None
    """The most tokens in a prompt and its answer together."""
    max_new_tokens: Count | None = None
    do_sample: bool = False
    temperature: Positive = 1.0
    top_k: Index = 0
    top_p: Fraction = 1.0
    """The likeliest token is always kept, so 0 takes only that one."""
    repetition_penalty: Positive = 1.0
    eos_token_id: Index | list[Index] | None = None
