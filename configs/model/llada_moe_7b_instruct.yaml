# @package _global_
engine:
  model_path: inclusionAI/LLaDA-MoE-7B-A1B-Instruct
