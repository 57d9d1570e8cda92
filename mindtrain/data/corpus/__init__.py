"""Pretraining corpora: raw text files, the folders that `mindtrain prepare corpus` writes, and Megatron's files."""

from mindtrain.data.corpus.megatron import BlendedMegatronDatasetDataLoader
from mindtrain.data.corpus.text_loader import TextCorpusDataLoader

__all__ = ["BlendedMegatronDatasetDataLoader", "TextCorpusDataLoader"]
