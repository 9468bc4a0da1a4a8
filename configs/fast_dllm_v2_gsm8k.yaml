# Fast-dLLM v2 7B, in the settings of its published speed.
format: 1
defaults:
  - model: fast_dllm_v2_7b
  - strategy: fast_dllm_v2
  - task: gsm8k_boxed
  - _self_
engine:
  block_size: 32
  sub_block_size: 8
  accept_threshold: 0.9
eval:
  apply_chat_template: true
  max_tokens: 2048
  temperature: 0
published:
  accuracy: 0.837
  source: arXiv 2509.26328
  data_hash: 'dfca7a7de99a'
  script:
    eval.dataset_name: gsm8k_fast_dllm_v2
    engine.accept_threshold: 1
