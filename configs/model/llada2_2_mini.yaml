# @package _global_
engine:
  model_path: inclusionAI/LLaDA2.2-mini
