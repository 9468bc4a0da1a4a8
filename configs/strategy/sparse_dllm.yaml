# @package _global_
engine:
  decoding_strategy: sparse_dllm
