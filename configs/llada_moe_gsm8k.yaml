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
published:
  accuracy: 0.8241
  source: the model card of inclusionAI/LLaDA2.0-mini-preview
  data_hash: 'dfca7a7de99a'
