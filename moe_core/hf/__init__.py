"""moe-core inside transformers. Importing this registers experts_implementation="moe_core"."""

try:
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError('this needs transformers: pip install "moe-core[hf]"') from error

from . import adapters, plugin
from .adapters import load_adapter
from .conversion import convert
from .loading import load_model
from .tokenizer import load_tokenizer

plugin.register()
adapters.register()

__all__ = ["convert", "load_adapter", "load_model", "load_tokenizer"]
