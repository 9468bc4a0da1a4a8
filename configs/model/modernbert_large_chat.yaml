# @package _global_
engine:
  model_path: dllm-hub/ModernBERT-large-chat-v0.1
