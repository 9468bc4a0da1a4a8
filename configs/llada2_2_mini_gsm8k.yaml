# LLaDA2.2-mini with deletions and insertions, in the defaults of its authors' code. The block size is the checkpoint's.
format: 1
defaults:
  - model: llada2_2_mini
  - strategy: indel
  - task: gsm8k_step_by_step
  - _self_
engine:
  steps_per_block: 32
  accept_threshold: 0.5
  edit_threshold: 0
  max_post_edit_steps: 16
eval:
  apply_chat_template: true
  max_tokens: 2048
  temperature: 0
