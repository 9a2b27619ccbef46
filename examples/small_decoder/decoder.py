"""A small decoder around `create_moe`, with grouped routing, a shared expert and int4 experts.

    python decoder.py one_rank.yaml
    torchrun --nproc-per-node 2 decoder.py two_ranks.yaml

Both print the same tokens. Only the config differs.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from moe_core import ModelConfig, create_moe
from moe_core.eplb import MoeLoadBalancer
from moe_core.routing import DeepSeekV3MoeRoutingMethod

VOCABULARY, HIDDEN, WIDTH, EXPERTS, LAYERS = 101, 64, 32, 8, 2


class Layer(nn.Module):
    def __init__(self, index: int, config: ModelConfig) -> None:
        super().__init__()
        self.qkv = nn.Linear(HIDDEN, 3 * HIDDEN)
        self.router = nn.Linear(HIDDEN, EXPERTS)
        self.shared = nn.Sequential(nn.Linear(HIDDEN, WIDTH), nn.SiLU(), nn.Linear(WIDTH, HIDDEN))
        routing = DeepSeekV3MoeRoutingMethod(
            2,
            n_group=4,
            topk_group=2,
            routed_scaling_factor=2.5,
            e_score_correction_bias=torch.randn(EXPERTS),
        )
        self.experts = create_moe(
            routing,
            EXPERTS,
            HIDDEN,
            WIDTH,
            model_config=config,
            layer_idx=index,
            reduce_results=True,
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(F.rms_norm(x, [HIDDEN])).chunk(3, dim=-1)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True)
        h = F.rms_norm(x, [HIDDEN])
        return x + self.experts(h, self.router(h)) + self.shared(h)


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, HIDDEN)
        self.layers = nn.Sequential(*(Layer(index, config) for index in range(LAYERS)))
        self.head = nn.Linear(HIDDEN, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layers(self.embed(tokens)))


def quantized_experts(config: ModelConfig) -> dict[str, Tensor]:
    """Stands in for a checkpoint: random experts, rounded to the config's format."""
    weight_format, _ = config.quant_config.formats()
    shapes = {"w1": (WIDTH, HIDDEN), "w3": (WIDTH, HIDDEN), "w2": (HIDDEN, WIDTH)}
    return {
        f"{expert}.{name}.{suffix}": tensor
        for expert in range(EXPERTS)
        for name, shape in shapes.items()
        for suffix, tensor in weight_format.quantize(torch.randn(shape) / 4, name).items()
    }


@torch.no_grad()
def main(config_path: str) -> None:
    config = ModelConfig.from_yaml(config_path)
    torch.manual_seed(0)
    original = Decoder(config)
    for layer in original.layers:
        layer.experts.load_weights(quantized_experts(config))

    with tempfile.TemporaryDirectory() as folder:  # each rank saves and reloads its own part
        save_file(original.state_dict(), Path(folder, "model.safetensors"))
        with torch.device("meta"):
            model = Decoder(config)
        model.load_state_dict(load_file(Path(folder, "model.safetensors")), assign=True)

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    tokens = torch.tensor([[1, 2, 3]])
    with MoeLoadBalancer(model) as balancer:
        for _ in range(24):
            tokens = torch.cat([tokens, compiled(tokens)[:, -1:].argmax(dim=-1)], dim=1)
            balancer.step()
        balancer.wait()
    if config.mapping.rank == 0:
        print("placement:", model.layers[0].experts.placement)
        print("tokens:", tokens[0].tolist())


if __name__ == "__main__":
    if "RANK" in os.environ:  # set by torchrun
        dist.init_process_group("gloo")
    main(sys.argv[1])
    if dist.is_initialized():
        dist.destroy_process_group()
