"""The tokens that have a role in a GGUF file's vocabulary."""

import warnings

from moe_core.dialects.settings import Settings

# llama.cpp stops at these, whether or not the file's keys name them.
_STOPS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|flush|>", "<|calls|>", "<end_of_turn>", "<eos>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<\uff5cend▁of▁sentence\uff5c>"),
    *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
}
_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")


def tokens_of(metadata: Settings) -> list[str]:
    # The items of a GGUF list have one type, so the first speaks for all.
    tokens = metadata.values.get("tokenizer.ggml.tokens", [])
    if not isinstance(tokens, list) or (tokens and not isinstance(tokens[0], str)):
        raise metadata.error("tokenizer.ggml.tokens must be a list of strings")
    return tokens


def token_id(metadata: Settings, role: str) -> int | None:
    key, count = f"tokenizer.ggml.{role}_token_id", len(tokens_of(metadata))
    index = metadata.integer(key, -1, least=-1)
    if 0 < count <= index:
        message = f"{metadata.origin}: {key} is ignored: it is {index}, of {count} tokens"
        warnings.warn(message, stacklevel=1)
        return None
    return index if index >= 0 else None


def stop_ids(metadata: Settings) -> list[int]:
    """Those that end generation, with EOS first."""
    # In byte-level vocabularies, </s> may be ordinary text.
    is_sentencepiece = metadata.text("tokenizer.ggml.model", "") == "llama"
    texts = _STOPS | {"</s>"} if is_sentencepiece else _STOPS
    found = {text: index for index, text in enumerate(tokens_of(metadata)) if text in texts}
    ids = [*(token_id(metadata, role) for role in _STOP_ROLES), *found.values()]
    # In gpt-oss and its like, <|end|> only closes one of an answer's messages.
    has_messages = found.keys() & {"<|call|>", "<|calls|>"}
    inner = found.get("<|end|>") if has_messages else None
    return [index for index in dict.fromkeys(ids) if index is not None and index != inner]
