"""Mllama's data: conversations about images, and the tokenizer and processor that make rows of them."""

from mindtrain.data.vision.dataset import ModalToTextSFTDataset
from mindtrain.data.vision.loader import BaseMultiModalDataLoader, BaseXModalToTextTransform
from mindtrain.data.vision.processor import MllamaProcessor
from mindtrain.data.vision.tokenizer import MllamaTokenizer

__all__ = [
    "BaseMultiModalDataLoader",
    "BaseXModalToTextTransform",
    "MllamaProcessor",
    "MllamaTokenizer",
    "ModalToTextSFTDataset",
]
