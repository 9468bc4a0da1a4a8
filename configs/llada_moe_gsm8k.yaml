# LLaDA-MoE under LLaDA's own decoding: one token for each step.
format: 1
defaults:
  - model: llada_moe_7b_instruct
  - strategy: semi_ar
  - task: gsm8k_step_by_step
  - _self_
engine:
  block_size: 32
  steps_per_block: 32
eval:
  apply_chat_template: true
  max_tokens: 512
  temperature: 0
