quant_config: {quant_algo: W4A16, group_size: 32}
