"""Tiny GGUF files of random blocks, written by the gguf package, and what they stand for."""

import gguf
import numpy as np
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from tests.checkpoint import tiny

Type = gguf.GGMLQuantizationType
PACKED = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()  # noqa: SIM905
# Where a block has its fp16 scale, and its offset. Any other type starts with its scale.
_HALVES = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,)}
_HALVES |= dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2))

SIZE, EXPERTS, HEADS = 256, 4, 4
TOKENS = ["<|end|>", "<|user|>", "ab", *sorted(ByteLevel.alphabet())]
TEMPLATE = "<|user|>{{ messages[0].content }}<|end|>"
# As in a Q4_K_M file, types differ by projection and by layer. The longest match counts.
RECIPE = {"": "Q4_K", "0.ffn_down": "Q6_K", "1.ffn_up": "Q5_K", "attn_v": "Q8_0", "output": "Q6_K"}
_LINEARS = {"attn_q": "q_proj", "attn_k": "k_proj", "attn_v": "v_proj", "attn_output": "o_proj"}
_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}


def random_blocks(name, shape, seed=0):
    """Rows of bytes, whose values have a root mean square of about 0.05."""
    random, (weights, size) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[Type[name]]
    blocks = random.integers(0, 256, (np.prod(shape) // weights, size), dtype=np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = random.integers(119, 123, len(blocks))
        return blocks.reshape(*shape[:-1], -1)
    halves = {at: random.normal(size=(len(blocks), 1)) for at in _HALVES.get(name, (0,))}

    def fill(factor):
        for at, values in halves.items():
            blocks[:, at : at + 2] = (values * factor).astype(np.float16).view(np.uint8)

    fill(1)
    fill(0.05 / gguf.dequantize(blocks, Type[name]).std())
    return blocks.reshape(*shape[:-1], -1)


def metadata():
    sizes = {
        "block_count": 2,
        "context_length": 128,
        "embedding_length": SIZE,
        "expert_count": EXPERTS,
        "expert_used_count": 2,
        "attention.head_count": HEADS,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 500.0,
    }
    tokenizer = {
        "ggml.model": "gpt2",
        "ggml.pre": "qwen2",
        "ggml.tokens": TOKENS,
        "ggml.token_type": [3, 3] + [1] * (len(TOKENS) - 2),
        "ggml.merges": ["a b"],
        "ggml.eos_token_id": 0,
        "chat_template": TEMPLATE,
    }
    own = {f"qwen3moe.{key}": value for key, value in sizes.items()}
    return own | {f"tokenizer.{key}": value for key, value in tokenizer.items()}


def qwen3(recipe=RECIPE):
    """A Qwen3-MoE as `write` takes its tensors, and in transformers with their values."""
    tensors, state = {}, {}

    def add(name, *shape, is_float=False):
        if is_float:
            kind, mean = "F32", float(len(shape) == 1)
            data = np.random.default_rng(len(tensors)).normal(mean, 0.2, shape).astype(np.float32)
        else:
            kind = recipe[max((part for part in recipe if part in name), key=len)]
            data = random_blocks(kind, shape, seed=len(tensors))
        tensors[f"{name}.weight"] = data, kind
        return torch.tensor(gguf.dequantize(data, Type[kind]))

    state["model.embed_tokens.weight"] = add("token_embd", len(TOKENS), SIZE)
    state["model.norm.weight"] = add("output_norm", SIZE, is_float=True)
    state["lm_head.weight"] = add("output", len(TOKENS), SIZE)
    for index in range(2):
        at = f"blk.{index}."
        layer = {f"self_attn.{own}": add(at + name, SIZE, SIZE) for name, own in _LINEARS.items()}
        for norms, size in ((_NORMS, SIZE), (_HEAD_NORMS, SIZE // HEADS)):
            layer |= {own: add(at + name, size, is_float=True) for name, own in norms.items()}
        layer["mlp.gate"] = add(f"{at}ffn_gate_inp", EXPERTS, SIZE, is_float=True)
        layer = {f"{name}.weight": values for name, values in layer.items()}
        gate, up, down = (
            add(f"{at}ffn_{name}_exps", EXPERTS, SIZE, SIZE) for name in ("gate", "up", "down")
        )
        layer["mlp.experts.gate_up_proj"] = torch.cat((gate, up), dim=1)
        layer["mlp.experts.down_proj"] = down
        state |= {f"model.layers.{index}.{name}": values for name, values in layer.items()}
    config = transformers.Qwen3MoeConfig(
        vocab_size=len(TOKENS),
        hidden_size=SIZE,
        moe_intermediate_size=SIZE,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        num_experts=EXPERTS,
        num_experts_per_tok=2,
        norm_topk_prob=True,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
        eos_token_id=0,
        experts_implementation="eager",
    )
    model = transformers.Qwen3MoeForCausalLM(config).eval().requires_grad_(False)
    model.load_state_dict(state)
    return tensors, model


def write(path, tensors, changes=None, architecture="qwen3moe", **options):
    """A change to None removes the key. `options` are the writer's, and may split the file."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (metadata() | (changes or {})).items():
        if value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            is_count = kind == gguf.GGUFValueType.INT32
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else kind)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def logits(model):
    with torch.no_grad():
        return model(tiny.token_ids()).logits


def assert_same_logits(model, expected):
    torch.testing.assert_close(logits(model), logits(expected), rtol=1e-4, atol=1e-4)
