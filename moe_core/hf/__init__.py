"""moe-core inside transformers. Importing this registers experts_implementation="moe_core"."""

try:
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError('this needs transformers: pip install "moe-core[hf]"') from error

from . import plugin
from .conversion import convert
from .loading import load_model
from .tokenizer import load_tokenizer

plugin.register()

__all__ = ["convert", "load_model", "load_tokenizer"]
