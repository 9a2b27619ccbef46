# TensorRT-LLM's form. The path is relative to this file.
moe_config:
  backend: Cpu  # in any letter case
  load_balancer: edited.yaml
