"""A correct unit in small steps. Each defective unit replaces one of them."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from moe_contracts import (
    ANY_WEIGHT_FORMAT,
    ActivationType,
    MoEEligibility,
    MoEImplBase,
    MoERunContext,
    MoEStaticCapability,
    PlainQuantMethod,
    projection_tensors,
)
from moe_contracts.unit import UNIT_REGISTRY


def unlisted(unit):
    """Keeps a unit out of the lists and reports that other tests look at."""
    UNIT_REGISTRY.remove(unit)
    return unit


class Steps:
    capabilities = MoEStaticCapability(
        weight_formats={ANY_WEIGHT_FORMAT},
        activations=set(ActivationType),
        supports_activation_clamp=True,
        supports_bias=True,
        supports_eplb=True,
        supports_backward=True,
        supports_borrowed_weights=True,
        syncs_host=True,
    )

    @classmethod
    def can_implement(cls, problem, deployment):
        return MoEEligibility.accept()

    def _get_quant_method(self):
        return PlainQuantMethod(self.setup)

    def quantize_input(self, x):
        return x, None

    def tensors(self, slot, name):
        return {key: t[slot] for key, t in projection_tensors(self.weights, name).items()}

    def matrix(self, slot, name):
        return self.setup.problem.weight_format.dequantize(self.tensors(slot, name))

    def linear(self, rows, slot, name):
        return rows @ self.matrix(slot, name).T + self.tensors(slot, name).get("bias", 0)

    def activate(self, gate, up):
        return self.setup.problem.activation.apply(gate, up)

    def expert(self, rows, slot):
        up = self.linear(rows, slot, "w3") if self.setup.problem.activation.is_gated else None
        return self.linear(self.activate(self.linear(rows, slot, "w1"), up), slot, "w2")

    def choices(self, ctx, slot):
        """The tokens and columns that name this slot."""
        return (ctx.slot_ids == slot).nonzero(as_tuple=True)

    def new_rows(self, ctx):
        return torch.zeros(*ctx.slot_ids.shape, self.setup.problem.hidden_size)

    def widen(self, ctx):
        return ctx.x.float()

    def weighted_rows(self, ctx):
        """fp32 [T, K, H]"""
        rows, x = self.new_rows(ctx), self.widen(ctx)
        for slot in ctx.slot_ids[ctx.slot_ids >= 0].unique().tolist():
            tokens, columns = self.choices(ctx, slot)
            rows[tokens, columns] = ctx.weights[tokens, columns, None] * self.expert(
                x[tokens], slot
            )
        return rows

    def run_moe(self, ctx):
        return self.weighted_rows(ctx).sum(dim=1).to(ctx.output_dtype)

    @classmethod
    def borrowed_matrix(cls, stack, expert):
        return stack[expert].float()

    @classmethod
    def run_borrowed(cls, problem, weights, ctx):
        def linear(rows, stack, biases, expert):
            bias = 0 if biases is None else biases[expert]
            return rows @ cls.borrowed_matrix(stack, expert).T + bias

        y = torch.zeros(ctx.x.shape)
        for expert in ctx.slot_ids[ctx.slot_ids >= 0].unique().tolist():
            tokens, columns = (ctx.slot_ids == expert).nonzero(as_tuple=True)
            x = ctx.x[tokens].float()
            up = None if weights.w3 is None else linear(x, weights.w3, weights.b3, expert)
            hidden = problem.activation.apply(linear(x, weights.w1, weights.b1, expert), up)
            rows = linear(hidden, weights.w2, weights.b2, expert)
            y.index_add_(0, tokens, ctx.weights[tokens, columns, None] * rows)
        return y.to(ctx.output_dtype)


class RoutingSteps(Steps):
    def logits(self, logits):
        return logits.float()

    def best(self, keys, count):
        return keys.sort(descending=True, stable=True).indices[:, :count]

    def rankable(self, keys):
        return keys.nan_to_num(nan=torch.finfo(torch.float32).min)

    rejected_group_key = -torch.inf

    def route(self, spec, logits):
        z = self.logits(logits)
        scorings = {"softmax": z.softmax(1), "sigmoid": z.sigmoid()}
        scores = scorings.get(spec.scoring, F.softplus(z).sqrt())
        if spec.selection_bias is not None:
            keys = self.rankable(scores + spec.selection_bias)
        else:
            keys = self.rankable(z if spec.n_group == 1 else scores)
        if spec.n_group > 1:
            groups = keys.view(len(keys), spec.n_group, -1)
            ranks = groups.topk(1 if spec.group_score == "max" else 2).values.sum(2)
            lost = torch.ones_like(ranks).scatter(1, self.best(ranks, spec.topk_group), 0).bool()
            keys = groups.masked_fill(lost[..., None], self.rejected_group_key).flatten(1)
        ids = self.best(keys, spec.top_k)
        weights = scores.gather(1, ids)
        if spec.renormalize:
            total = weights.sum(1, keepdim=True) + spec.norm_epsilon
            weights = weights / total.clamp(min=spec.norm_floor)
        return ids.int(), weights * spec.scaling_factor


class TrainingSteps(Steps):
    capabilities = replace(Steps.capabilities, supports_backward=False)

    def product(self, rows, slot, name, transposed):
        return rows @ self.matrix(slot, name) if transposed else self.linear(rows, slot, name)

    def bind_products(self):
        def multiply(name, rows, counts, transposed):
            parts = zip(rows.float().split([*counts.values()]), counts, strict=True)
            return torch.cat([self.product(part, slot, name, transposed) for part, slot in parts])

        return multiply

    def update(self, rows, factors, entry):
        return factors.scale * rows @ factors.a[entry].float().T @ factors.b[entry].float()

    def run_with_adapters(self, ctx, adapters):
        def linear(row, name):
            update = self.update(row, own[name], adapters.entries[slot]) if name in own else 0
            return self.linear(row, slot, name) + update

        y = torch.zeros(ctx.x.shape)
        for token, column in (ctx.slot_ids >= 0).nonzero().tolist():
            slot, index = int(ctx.slot_ids[token, column]), int(adapters.ids[token])
            row, own = ctx.x[token].float(), adapters.factors[index] if index >= 0 else {}
            up = linear(row, "w3") if self.setup.problem.activation.is_gated else None
            hidden = self.activate(linear(row, "w1"), up)
            y[token] += ctx.weights[token, column] * linear(hidden, "w2")
        return y.to(ctx.output_dtype)


@unlisted
class SoundInTraining(TrainingSteps, MoEImplBase):
    pass


class BlockSteps(RoutingSteps):
    def slots_of(self, ids):
        first, end = self.setup.binding.slot_start, self.setup.binding.slot_end
        return torch.where((first <= ids) & (ids < end), ids - first, -1)

    def bind_block(self, block):
        def project(linear, rows):
            return rows @ linear.weight.float().T + (0 if linear.bias is None else linear.bias)

        def call(x, with_ids):
            rows = x.flatten(0, -2).float()
            ids, weights = self.route(block.routing, project(block.router, rows))
            options = {"x_sf": None, "output_dtype": torch.float32}
            slots = self.slots_of(ids)
            y = self.run_moe(MoERunContext(x=rows, slot_ids=slots, weights=weights, **options))
            if shared := block.shared:
                up = project(shared["w3"], rows) if "w3" in shared else None
                gate = project(block.shared_gate, rows).sigmoid() if block.shared_gate else 1
                y += gate * project(shared["w2"], self.activate(project(shared["w1"], rows), up))
            return y.to(x.dtype).view(x.shape), ids if with_ids else None

        return call


def _round_to_fp4(values):
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    return grid[(values.abs()[..., None] - grid).abs().argmin(-1)] * values.sign()


def _round_to_fp8(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


# The rounding, the largest code, and the block size (0 is the whole row).
_ROUNDINGS = {
    "fp8": (_round_to_fp8, 448, 0),
    "mxfp8": (_round_to_fp8, 448, 32),
    "nvfp4": (_round_to_fp4, 6, 16),
    "mxfp4": (_round_to_fp4, 6, 32),
    "int8": (torch.round, 127, 0),
}


class QuantizingSteps(Steps):
    """Really rounds the inputs of both products, as a kernel on that format would."""

    @classmethod
    def can_implement(cls, problem, deployment):
        return MoEEligibility.accept(activation_format=problem.activation_format)

    def linear(self, rows, slot, name):
        if (kind := self.setup.activation_format) is not None:
            rounding, largest, block = _ROUNDINGS[kind]
            size = rows.shape[1]
            blocks = F.pad(rows, (0, -size % (block or size))).unflatten(1, (-1, block or size))
            scale = (blocks.abs().amax(2, keepdim=True) / largest).clamp(min=1e-30)
            if kind.startswith("mx"):
                scale = scale.log2().ceil().exp2()
            rows = (rounding(blocks / scale) * scale).flatten(1)[:, :size]
        return super().linear(rows, slot, name)


@unlisted
class Sound(BlockSteps, MoEImplBase):
    pass


@unlisted
class SoundQuantizing(QuantizingSteps, MoEImplBase):
    pass


@unlisted
class RoundsEverything(Steps, MoEImplBase):
    """As coarse as the rules allow: weights and all intermediates are in the layer's dtype."""

    def _rounded(self, tensor):
        return tensor.to(self.setup.problem.dtype).float()

    def matrix(self, slot, name):
        return self._rounded(super().matrix(slot, name))

    def linear(self, rows, slot, name):
        return self._rounded(super().linear(self._rounded(rows), slot, name))

    def weighted_rows(self, ctx):
        return self._rounded(super().weighted_rows(ctx))
