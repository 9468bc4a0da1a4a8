# @package _global_
engine:
  decoding_strategy: d2_cache
