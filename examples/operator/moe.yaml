# TensorRT-LLM's form. The path is relative to this file.
moe_config:
  backend: auto
  load_balancer: placement.yaml
