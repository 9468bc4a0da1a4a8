# The 0.6B Tiny-A2D, which fits a laptop, in its authors' settings: one token for each step.
format: 1
defaults:
  - model: tiny_a2d
  - strategy: bd3lm
  - task: gsm8k_cot
  - _self_
engine:
  block_size: 32
  steps_per_block: 32
eval:
  num_fewshot: 0
  apply_chat_template: true
  chat_template_kwargs: {enable_thinking: false}
  max_tokens: 256
  temperature: 0
published:
  accuracy: 0.466
  source: github.com/ZHZisZZ/dllm, examples/a2d/README.md
  data_hash: 'dfca7a7de99a'
