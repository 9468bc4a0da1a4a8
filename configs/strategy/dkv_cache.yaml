# @package _global_
engine:
  decoding_strategy: dkv_cache
