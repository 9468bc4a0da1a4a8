# The block-causal A2D of Qwen2.5-Coder-0.5B, in Tiny-A2D's settings: one token for each step.
format: 1
defaults:
  - model: a2d_coder
  - strategy: bd3lm
  - task: gsm8k_cot
  - _self_
engine:
  block_size: 32
  steps_per_block: 32
eval:
  apply_chat_template: true
  num_fewshot: 0
  max_tokens: 256
  temperature: 0
