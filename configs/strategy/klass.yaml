# @package _global_
engine:
  decoding_strategy: klass
