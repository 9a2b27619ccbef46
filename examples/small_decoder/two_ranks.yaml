quant_config: {quant_algo: W4A16, group_size: 32}
mapping: {tp_size: 2, moe_ep_size: 2}
moe_load_balancer: {num_slots: 10, layer_updates_per_iter: 1}
