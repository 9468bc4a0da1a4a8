# DMax-Math-16B, in its authors' settings for mathematics.
format: 1
defaults:
  - model: dmax_math_16b
  - strategy: dmax
  - task: gsm8k_step_by_step
  - _self_
engine:
  block_size: 32
  accept_threshold: 0.5
  token_merge_top_k: 1
eval:
  apply_chat_template: true
  max_tokens: 2048
  temperature: 0
published:
  accuracy: 0.921
  source: github.com/czg1225/DMax, assets/exp.png
  data_hash: 'dfca7a7de99a'
  script:
    eval.dataset_name: gsm8k_dmax
