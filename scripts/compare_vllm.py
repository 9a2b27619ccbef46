"""The figures in docs/how-to/serve.md: vLLM on Granite, with its own experts and with ours.

build/vllm/bin/python scripts/compare_vllm.py

Each engine has a process of its own, and they take turns.
"""

import json
import multiprocessing
import os
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROUNDS = 5
ENGINES: dict[str, dict[str, Any] | None] = {
    "stock bf16": None,
    "moe-core bf16": {},
    "moe-core int4": {"quantize": "int4", "int8_activations": True},
}
# Requests, the tokens in each prompt, and the tokens to generate for each.
JOBS = {"1 request": (1, 1, 16), "16 requests": (16, 1, 8), "512-token prompt": (1, 512, 1)}
ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
}


class Engine:
    here: "Engine"  # the one of this process

    def __init__(self, settings: dict[str, Any] | None) -> None:
        from vllm import LLM

        ours = {"quantization": "moe_core", "additional_config": {"moe_core": settings}}
        self.llm = LLM(
            GRANITE,
            enforce_eager=True,
            max_model_len=1024,
            enable_prefix_caching=False,
            **({} if settings is None else ours),
        )
        self.in_experts = self.entered = 0.0
        self.llm.apply_model(self.watch)
        Engine.here = self

    def watch(self, model: Any) -> None:
        """Routing is timed too, because vLLM's CPU kernel does it in the same call."""
        for name, module in model.named_modules():
            if name.endswith(".experts"):
                module.register_forward_pre_hook(self.enter)
                module.register_forward_hook(self.leave)

    def enter(self, *_: Any) -> None:
        self.entered = time.perf_counter()

    def leave(self, *_: Any) -> None:
        self.in_experts += time.perf_counter() - self.entered


def run(job: str, seed: int) -> tuple[float, float]:
    """Seconds in all, and in the experts."""
    from vllm import SamplingParams

    engine, (requests, length, new), draw = Engine.here, JOBS[job], random.Random(seed)
    prompts = [draw.choices(range(1000, 40000), k=length) for _ in range(requests)]
    sampling = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True)
    engine.in_experts, started = 0.0, time.perf_counter()
    engine.llm.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
    return time.perf_counter() - started, engine.in_experts


def resident_mib() -> int:
    return int(psutil.Process().memory_info().rss) >> 20


def main() -> None:
    os.environ |= ENVIRONMENT
    spawn = multiprocessing.get_context("spawn")
    pools = {name: ProcessPoolExecutor(1, spawn, Engine, (one,)) for name, one in ENGINES.items()}
    for warm_up in [pool.submit(run, job, -1) for job in JOBS for pool in pools.values()]:
        warm_up.result()
    for job, (requests, length, new) in JOBS.items():
        rounds = [
            [pool.submit(run, job, seed).result() for pool in pools.values()]
            for seed in range(ROUNDS)
        ]
        for name, times in zip(pools, zip(*rounds, strict=True), strict=True):
            whole, experts = map(statistics.median, zip(*times, strict=True))
            rate = round(requests * max(length, new) / whole, 1)
            row = {"tokens_a_second": rate, "ms_in_experts": round(1000 * experts)}
            print(json.dumps({"job": job, "engine": name} | row), flush=True)
    for name, pool in pools.items():
        print(json.dumps({"engine": name, "resident_mib": pool.submit(resident_mib).result()}))
        pool.shutdown()


if __name__ == "__main__":
    main()
