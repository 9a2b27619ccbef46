"""The layer as a loop over tokens in float64, for autograd to follow."""

import torch

from tests.support.layers import E, H, I, K, randn, swiglu

SHAPES = {"w1": (I, H), "w3": (I, H), "w2": (H, I)}


def expert_rows(weights, x, ids, scores, activation=swiglu, on_input=False):
    """[T, K, H], and the scores still to be applied. `weights` may be one for each token."""

    def linear(own, e, name, row):
        return own[f"{e}.{name}.weight"].double() @ row + own.get(f"{e}.{name}.bias", 0)

    rows = [0 * scores.nan_to_num().sum() * x.new_zeros(0, x.shape[1])]
    for t, row in enumerate(x):
        own = weights[t] if isinstance(weights, list) else weights
        for e, w in zip(ids[t].tolist(), scores[t], strict=True):
            if e < 0:
                rows.append(torch.zeros_like(row)[None])
                continue
            given = w * row if on_input else row
            up = linear(own, e, "w3", given) if f"{e}.w3.weight" in own else None
            rows.append(linear(own, e, "w2", activation(linear(own, e, "w1", given), up))[None])
    return torch.cat(rows).view(*ids.shape, x.shape[1]), torch.where(
        ids < 0, 0, 1 if on_input else scores
    )


def routed(*arguments, **options):
    rows, scores = expert_rows(*arguments, **options)
    return (rows * scores[..., None]).sum(dim=1)


def from_logits(weights, x, logits, top_k=K, **options):
    best = logits.topk(top_k)
    return routed(weights, x, best.indices, best.values.softmax(dim=1), **options)


def results(run, *tensors, dtype=None, dy=None):
    """What `run` gives, and the gradient of each tensor."""
    leaves = [t.detach().to(dtype or t.dtype).requires_grad_() for t in tensors]
    y = run(*leaves)
    dy = (randn(*y.shape, seed=7).bfloat16() if dy is None else dy).to(y.dtype)
    return [y.detach(), *torch.autograd.grad(y, leaves, dy, materialize_grads=True)]


def assert_same(found, expected, tolerance=2e-5):
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert ours.shape == theirs.shape
        error = (ours.double() - theirs).norm()
        assert error <= tolerance * theirs.norm() + 1e-9, f"{index}: {error} of {theirs.norm()}"


def assert_gradients(run, oracle, *tensors, tolerance=2e-5):
    assert_same(results(run, *tensors), results(oracle, *tensors, dtype=torch.float64), tolerance)


def random_adapter(seed, rank=3, names=SHAPES, experts=range(E)):
    adapter = {}
    for place, (e, name) in enumerate((e, name) for e in experts for name in names):
        (outputs, inputs), own = SHAPES[name], 1000 * seed + 2 * place
        adapter[f"{e}.{name}.lora_A"] = randn(rank, inputs, seed=own) / inputs**0.5
        adapter[f"{e}.{name}.lora_B"] = randn(outputs, rank, seed=own + 1) / 2
    return adapter


def merged(weights, adapter, scale=1.0):
    found = {key: tensor.double() for key, tensor in weights.items()}
    for key in (key.removesuffix(".lora_A") for key in adapter if key.endswith("A")):
        update = adapter[f"{key}.lora_B"].double() @ adapter[f"{key}.lora_A"].double()
        found[f"{key}.weight"] = found[f"{key}.weight"] + scale * update
    return found
