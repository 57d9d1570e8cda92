"""The data pipeline, from files to batches.

A loader reads records, such as the lines of a JSON file. Handlers transform them, for example into tokenised samples. A
dataset then makes rows of `seq_length` tokens from the samples, and batches from the rows.
"""

from mindtrain.data import corpus, pairs, vision
from mindtrain.data.causal import CausalLanguageModelDataset
from mindtrain.data.classification import PromptClassificationDataset
from mindtrain.data.hugging_face import HFDataLoader
from mindtrain.data.instructions import AlpacaInstructDataHandler
from mindtrain.data.mindrecord import MindDataset
from mindtrain.data.packing import PackingHandler
from mindtrain.data.tokenizers.bloom import BloomTokenizer
from mindtrain.data.tokenizers.classes import AutoTokenizer, ByteTokenizer
from mindtrain.data.tokenizers.glm4 import ChatGLM4Tokenizer
from mindtrain.data.tokenizers.llama import LlamaTokenizer
from mindtrain.data.tokenizers.llama3 import Llama3Tokenizer
from mindtrain.data.tokenizers.pangu import PanguAlphaTokenizer
from mindtrain.data.tokenizers.processor import TextProcessor
from mindtrain.data.tokenizers.qwen2 import Qwen2Tokenizer

__all__ = [
    "AlpacaInstructDataHandler",
    "AutoTokenizer",
    "BloomTokenizer",
    "ByteTokenizer",
    "CausalLanguageModelDataset",
    "ChatGLM4Tokenizer",
    "HFDataLoader",
    "Llama3Tokenizer",
    "LlamaTokenizer",
    "MindDataset",
    "PackingHandler",
    "PanguAlphaTokenizer",
    "PromptClassificationDataset",
    "Qwen2Tokenizer",
    "TextProcessor",
    "corpus",
    "pairs",
    "vision",
]
