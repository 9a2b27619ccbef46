"""A run that is over quickly."""

from moe_core.bench.limit import Limit

E, K, H, I = 8, 2, 64, 32  # noqa: E741
SHAPE = f"E={E},K={K},H={H},I={I}"
SMALL = {"model": SHAPE, "layer_indices": (0,), "tokens": (256,), "run_times": 2, "peers": ()}
SMALL |= {"device": "cpu"}
LIMIT = Limit(bytes_per_s=1e9, flops=1e10, int8_flops=4e10, method="decree")
AS_PUBLISHED = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}  # gpt-oss's, which peers build in
