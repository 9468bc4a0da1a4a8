# @package _global_
engine:
  decoding_strategy: self_speculation
