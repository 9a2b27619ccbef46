"""A model's tokenizer, from its own files or from a GGUF file's metadata."""

import os
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.integrations.gguf import gguf_tokenizer_mapping as theirs

from moe_core.checkpoint.files import ModelFiles, ModelName, read_settings
from moe_core.checkpoint.gguf.vocabulary import token_id, tokens_of
from moe_core.dialects.settings import Settings

from .adapters import files_of_base, has_own_tokenizer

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
# These start a text with BOS, unless the file says otherwise.
_WITH_BOS = (
    *("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "jina-v5-nano"),
    *("lfm2", "tekken", "pixtral"),
)
_WHOLE_WORDS = ("glm4", "gpt-4o", *_WITH_BOS)  # these try no merge on a token
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_FLAGS = ("add_bos_token", "add_eos_token")


def load_tokenizer(
    name: ModelName,
    *,
    gguf_file: str | None = None,
    revision: str | None = None,
    subfolder: str = "",
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
) -> Any:
    """The tokenizer of what `load_model` would open. For an adapter, its own or else its base's."""
    hub: dict[str, Any] = {"revision": revision, "subfolder": subfolder, "token": token}
    hub |= {"cache_dir": cache_dir, "local_files_only": local_files_only}
    files, is_adapter = files_of_base(name, gguf_file, hub)
    if is_adapter and has_own_tokenizer(name, hub):
        return AutoTokenizer.from_pretrained(
            os.path.expanduser(name), trust_remote_code=False, **hub
        )
    return tokenizer_of(files)


def tokenizer_of(files: ModelFiles) -> Any:
    if not files.has_tokenizer():
        raise files.missing("tokenizer.json", "generating text needs the model's tokenizer")
    name, options = (files.folder, {}) if files.is_local else (files.name, files.hub_options)
    try:
        if files.gguf is None:
            return AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
        metadata = files.gguf.metadata
        if not files.has_tokenizer_files():
            backend = _backend(metadata)
            return PreTrainedTokenizerFast(tokenizer_object=backend, **_settings(metadata))
        # Without a config, a model's own class would put its defaults over tokenizer.json.
        config = files.find("tokenizer_config.json")
        reader: Any = AutoTokenizer if config else PreTrainedTokenizerFast
        tokenizer = reader.from_pretrained(name, trust_remote_code=False, **options)
        _complete(tokenizer, _settings(metadata), read_settings(config) if config else None)
        return tokenizer
    except Exception as error:  # the tokenizers package raises bare Exceptions
        raise ValueError(f"{files.origin}: the tokenizer cannot be read: {error}") from error


def _settings(metadata: Settings) -> dict[str, Any]:
    """What tokenizer_config.json would hold."""
    tokens, settings = tokens_of(metadata), dict[str, Any]()
    for name, role in _ROLES.items():
        index = token_id(metadata, role)
        settings[name] = tokens[index] if tokens and index is not None else None
    is_sentencepiece = metadata.text("tokenizer.ggml.model", "") == "llama"
    has_bos = is_sentencepiece or metadata.text("tokenizer.ggml.pre", "") in _WITH_BOS
    for flag, default in zip(_FLAGS, (has_bos, False), strict=True):
        is_wanted = metadata.flag(f"tokenizer.ggml.{flag}", default)
        settings[flag] = is_wanted and settings[flag.removeprefix("add_")] is not None
    return settings | {"chat_template": metadata.text("tokenizer.chat_template", "") or None}


def _complete(tokenizer: Any, settings: dict[str, Any], config: Settings | None) -> None:
    """Takes from a GGUF file's settings what the tokenizer's own files leave open."""
    tokenizer.chat_template = tokenizer.chat_template or settings["chat_template"]
    vocabulary = tokenizer.get_vocab()
    for name in _ROLES:
        if getattr(tokenizer, name) is None and settings[name] in vocabulary:
            tokenizer.add_special_tokens({name: settings[name]})
    if not tokenizer.num_special_tokens_to_add():
        for flag in _FLAGS:
            if settings[flag] and not (config and config.has(flag)):
                setattr(tokenizer, flag, True)


def _backend(metadata: Settings) -> Tokenizer:
    if metadata.text("tokenizer.ggml.model") == "gpt2":
        return _byte_level(metadata)
    names = theirs.GGUF_TOKENIZER_MAPPING["tokenizer"].items()
    found = {name: metadata.values.get(f"tokenizer.{key}") for key, name in names}
    parts = {name: value for name, value in found.items() if value is not None}
    if not parts.keys() & {"merges", "scores"}:
        raise ValueError("tokenizer.ggml.scores is missing")
    backend: Tokenizer
    backend, _ = theirs.convert_gguf_tokenizer(metadata.text("general.architecture"), parts)
    if not metadata.flag("tokenizer.ggml.add_space_prefix", True):
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    return backend


def _byte_level(metadata: Settings) -> Tokenizer:
    """transformers' own takes an unknown split for GPT-2's, and drops some control tokens."""
    name, tokens = metadata.text("tokenizer.ggml.pre", ""), tokens_of(metadata)
    remedy = "Put the model's tokenizer.json beside the file, and name the file with gguf_file"
    if name not in _SPLITS:
        raise ValueError(f"its pre-tokenizer {name!r} is unknown. {remedy}")
    if not metadata.has("tokenizer.ggml.merges"):
        raise ValueError(f"tokenizer.ggml.merges is missing. {remedy}")
    vocabulary = {token: index for index, token in enumerate(tokens)}
    merges = [tuple(merge.split(" ")) for merge in metadata.values["tokenizer.ggml.merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=name in _WHOLE_WORDS))
    steps: list[Any] = [pre_tokenizers.Split(Regex(p), "isolated") for p in _SPLITS[name]]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence(steps),
        decoders.ByteLevel(),
    )
    if name in _COMPOSED:
        tokenizer.normalizer = normalizers.NFC()
    kinds = zip(tokens, metadata.values.get("tokenizer.ggml.token_type", ()), strict=False)
    added = [(token, kind) for token, kind in kinds if kind in (_CONTROL, _USER_DEFINED)]
    tokenizer.add_tokens([AddedToken(t, normalized=False, special=k == _CONTROL) for t, k in added])
    return tokenizer
