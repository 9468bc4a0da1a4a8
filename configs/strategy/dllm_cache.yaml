# @package _global_
engine:
  decoding_strategy: dllm_cache
