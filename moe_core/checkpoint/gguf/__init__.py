"""GGUF files, presented as the config and the tensors that transformers would have saved."""

from .model import GgufModel, is_gguf

__all__ = ["GgufModel", "is_gguf"]
