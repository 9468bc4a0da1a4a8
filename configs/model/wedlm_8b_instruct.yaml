# @package _global_
engine:
  model_path: tencent/WeDLM-8B-Instruct
