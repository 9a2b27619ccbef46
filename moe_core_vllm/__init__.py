"""`vllm serve MODEL --quantization moe_core`. Tested with vLLM 0.32.0.

vLLM calls `register` in every process, so this stands apart from moe_core, which it imports only
once a model asks for it.
"""


def register() -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config

    from .config import NAME, MoeCoreConfig

    register_quantization_config(NAME)(MoeCoreConfig)
