"""Granite as compressed-tensors writes it. Run as a module, it tries the whole model."""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file

from moe_core.checkpoint.files import ModelFiles
from moe_core.hf import load_model
from tests.checkpoint.writers import DIALECTS

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SCHEMES = {
    "fp8_block": DIALECTS["ct fp8 block"],
    "nvfp4": DIALECTS["ct nvfp4"],
    "int4": DIALECTS["ct int4"],
}


def write_compressed(folder, dialect, layers):
    """The attention and experts of `layers`, a shard each. The rest links to the original."""
    files = ModelFiles(GRANITE)
    (folder / "original.safetensors").symlink_to(files.find("model.safetensors"))
    with safe_open(folder / "original.safetensors", "pt") as original:
        shard_of = dict.fromkeys(original.keys(), "original.safetensors")
        for layer in layers:
            tensors = {}
            for key in [key for key in shard_of if key.startswith(f"model.layers.{layer}.")]:
                if key.endswith(("_proj.weight", "_linear.weight")):
                    del shard_of[key]
                    tensors |= _compress(
                        key.removesuffix(".weight"), original.get_tensor(key), dialect
                    )
            save_file(tensors, folder / f"{layer}.safetensors")
            shard_of |= dict.fromkeys(tensors, f"{layer}.safetensors")
    config = json.loads(files.config_path.read_text()) | {"quantization_config": dialect.config}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))


def _compress(module, weight, dialect):
    if weight.ndim == 2:
        written = dialect.write(weight.float())[0]
    else:
        experts = [dialect.write(matrix.float())[0] for matrix in weight]
        written = {suffix: torch.stack([one[suffix] for one in experts]) for suffix in experts[0]}
    return {f"{module}.{suffix}": tensor.contiguous() for suffix, tensor in written.items()}


def continuation(model, new_tokens=10):
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)
    return tokenizer.decode(output[0, inputs.input_ids.shape[1] :])


if __name__ == "__main__":
    for name, dialect in SCHEMES.items():
        with tempfile.TemporaryDirectory() as folder:
            write_compressed(Path(folder), dialect, range(24))
            print(name, repr(continuation(load_model(folder), 24)), flush=True)
