"""A model's tokenizer, from its own files or from a GGUF file's metadata."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.integrations.gguf import gguf_tokenizer_mapping as theirs

from moe_core.checkpoint.files import ModelFiles, ModelName
from moe_core.checkpoint.gguf import GgufModel
from moe_core.dialects.settings import Settings

_CONTROL, _USER_DEFINED = 3, 4  # as tokenizer.ggml.token_type has them
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# How text is cut before merging, by tokenizer.ggml.pre. Each pattern cuts the pieces of the last.
_SPLITS: dict[str, tuple[str, ...]] = {
    **{name: (pattern,) for name, pattern in theirs.GGUF_PRE_TOKENIZER_SPLITS.items()},
    "gpt-2": (_GPT2,),
    "olmo": (_GPT2,),
    "refact": (r"\p{N}", _GPT2),
    "glm4": (theirs.GGUF_PRE_TOKENIZER_SPLITS["llama3"],),
    "deepseek-llm": (
        r"[\r\n]",
        r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
        r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+",
        r"\s+$",
        r"[\x{0800}-\x{9FA5}\x{AC00}-\x{D7FF}]+",
        r"\p{N}+",
    ),
    "deepseek-v3": (
        r"\p{N}{1,3}",
        r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
}
_COMPOSED = ("olmo", "qwen2", "qwen35")  # these normalize text to NFC
_WHOLE_WORDS = ("glm4", "gpt-4o", "llama-bpe", "llama3", "tekken")  # these try no merge on a token


def load_tokenizer(name: ModelName, *, gguf_file: str | None = None, **options: Any) -> Any:
    """The tokenizer of what `load_model` would open. `options` are its `revision` and the like."""
    return tokenizer_of(ModelFiles(name, gguf_file=gguf_file, **options))


def tokenizer_of(files: ModelFiles) -> Any:
    if not files.has_tokenizer():
        raise files.missing("tokenizer.json", "generating text needs the model's tokenizer")
    try:
        if files.gguf and not files.has_tokenizer_files():
            return _from_gguf(files.gguf)
        name, options = (files.folder, {}) if files.is_local else (files.name, files.hub_options)
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # the tokenizers package raises bare Exceptions
        raise ValueError(f"{files.origin}: the tokenizer cannot be read: {error}") from error


def _from_gguf(gguf: GgufModel) -> Any:
    architecture, parts, settings = theirs.get_gguf_tokenizer(str(gguf.paths[0]))
    if parts["tokenizer_type"] == "gpt2":
        backend = _byte_level(Settings(parts, "tokenizer.ggml"))
    else:
        backend, _ = theirs.convert_gguf_tokenizer(architecture, parts)
    return PreTrainedTokenizerFast(tokenizer_object=backend, **settings)


def _byte_level(parts: Settings) -> Tokenizer:
    """transformers' own takes an unknown split for GPT-2's, and drops some control tokens."""
    name, tokens = parts.text("pre_tokenizer_type", ""), parts.values["tokens"]
    if name not in _SPLITS:
        raise ValueError(
            f"its pre-tokenizer {name!r} is unknown. Put the model's tokenizer.json in a folder "
            "with the file, and name the file with gguf_file"
        )
    vocabulary = {token: index for index, token in enumerate(tokens)}
    merges = [tuple(merge.split(" ")) for merge in parts.values["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=name in _WHOLE_WORDS))
    steps: list[Any] = [pre_tokenizers.Split(Regex(p), "isolated") for p in _SPLITS[name]]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence(steps),
        decoders.ByteLevel(),
    )
    if name in _COMPOSED:
        tokenizer.normalizer = normalizers.NFC()
    kinds = zip(tokens, parts.values.get("token_type", ()), strict=False)
    added = [(token, kind) for token, kind in kinds if kind in (_CONTROL, _USER_DEFINED)]
    tokenizer.add_tokens([AddedToken(t, normalized=False, special=k == _CONTROL) for t, k in added])
    return tokenizer
