# @package _global_
engine:
  decoding_strategy: seeded_block
