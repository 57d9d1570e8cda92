"""The registered tokenizers, and the keys and folders that they are loaded from."""
