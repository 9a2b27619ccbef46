"""Small layers, and a per-token loop to hold them to."""

import torch
import torch.nn.functional as F

from moe_contracts import MoEEligibility, MoEImplBase, PlainQuantMethod
from moe_core import ModelConfig, create_moe
from moe_core.resolution.discovery import reference_unit
from moe_core.routing import RenormalizeMoeRoutingMethod

E, K, H, I = 6, 2, 24, 10  # noqa: E741
UNITS = ["VanillaMoE", "CpuFusedMoE"]


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def random_weights(experts=E, hidden=H, width=I, *, bias=False, gated=True, seed=0):
    shapes = {"w1": (width, hidden), "w2": (hidden, width)}
    if gated:
        shapes["w3"] = shapes["w1"]
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for e in range(experts):
        for name, (n, k) in shapes.items():
            weights[f"{e}.{name}.weight"] = torch.randn(n, k, generator=generator) / k**0.5
            if bias:
                weights[f"{e}.{name}.bias"] = torch.randn(n, generator=generator)
    return weights


def constant_weights(values, hidden=H, width=I):
    """Expert e returns values[e] whatever its input. The layer needs bias=True."""
    weights = random_weights(len(values), hidden, width, bias=True)
    for e, value in enumerate(values):
        weights[f"{e}.w2.weight"].zero_()
        weights[f"{e}.w2.bias"].fill_(value)
    return weights


def build(weights=None, routing=None, *, unit="AUTO", dtype=torch.float32, config=None, **options):
    """A loaded layer of the weights' own shape."""
    weights = weights or random_weights()
    width, hidden = weights["0.w1.weight"].shape
    moe = create_moe(
        routing or RenormalizeMoeRoutingMethod(K),
        1 + max(int(key.split(".")[0]) for key in weights),
        hidden,
        width,
        dtype,
        bias="0.w1.bias" in weights,
        model_config=ModelConfig(moe_backend=unit, **(config or {})),
        **options,
    )
    moe.load_weights(weights)
    return moe


def swiglu(gate, up):
    return gate * torch.sigmoid(gate) * up


def loop(weights, x, ids, scores, *, activation=swiglu, on_input=False):
    def linear(e, name, row):
        bias = weights.get(f"{e}.{name}.bias", torch.zeros(()))
        return weights[f"{e}.{name}.weight"].double() @ row + bias.double()

    y = torch.zeros(x.shape, dtype=torch.float64)
    for t, row in enumerate(x.double()):
        for e, w in zip(ids[t].tolist(), scores[t].tolist(), strict=True):
            if e >= 0:
                given = w * row if on_input else row
                up = linear(e, "w3", given) if f"{e}.w3.weight" in weights else None
                out = linear(e, "w2", activation(linear(e, "w1", given), up))
                y[t] += out if on_input else w * out
    return y


def routed_loop(weights, x, logits, top_k=K, **options):
    best = logits.double().topk(top_k)
    return loop(weights, x, best.indices, F.softmax(best.values, dim=1), **options)


def assert_close(actual, expected):
    """For fp32 layers of these sizes: a few dozen roundings of values near 1."""
    torch.testing.assert_close(actual.double(), expected.double(), rtol=1e-5, atol=1e-5)


class Plain:
    """The four methods of a unit, for tests that change one thing about it."""

    @classmethod
    def can_implement(cls, problem, deployment):
        return MoEEligibility.accept()

    def _get_quant_method(self):
        return PlainQuantMethod(self.setup)

    def quantize_input(self, x):
        return x, None

    def run_moe(self, ctx):
        return reference_unit().run_moe(self, ctx)


def unit_class(name, **members):
    """A unit that lasts as long as the test that makes it."""
    return type(MoEImplBase)(
        name, (Plain, MoEImplBase), {"__qualname__": f"<locals>.{name}", **members}
    )
