"""From files to batches: loaders read records, handlers transform them, and a dataset makes rows of them."""

from mindtrain.data import corpus, pairs, vision
from mindtrain.data.causal import CausalLanguageModelDataset
from mindtrain.data.hugging_face import HFDataLoader
from mindtrain.data.instructions import AlpacaInstructDataHandler
from mindtrain.data.mindrecord import MindDataset
from mindtrain.data.packing import PackingHandler
from mindtrain.data.tokenizers.bloom import BloomTokenizer
from mindtrain.data.tokenizers.classes import AutoTokenizer, ByteTokenizer
from mindtrain.data.tokenizers.pangu import PanguAlphaTokenizer
from mindtrain.data.tokenizers.processor import TextProcessor

__all__ = [
    "AlpacaInstructDataHandler",
    "AutoTokenizer",
    "BloomTokenizer",
    "ByteTokenizer",
    "CausalLanguageModelDataset",
    "HFDataLoader",
    "MindDataset",
    "PackingHandler",
    "PanguAlphaTokenizer",
    "TextProcessor",
    "corpus",
    "pairs",
    "vision",
]
