# WeDLM-8B-Instruct in the defaults of its authors' engine, but greedy.
format: 1
defaults:
  - model: wedlm_8b_instruct
  - strategy: wedlm
  - task: gsm8k_boxed
  - _self_
engine:
  window_size: 16
  entropy_threshold: 0.4
  position_penalty: 0.02
eval:
  apply_chat_template: true
  max_tokens: 1024
  temperature: 0
published:
  accuracy: 0.9227
  source: github.com/Tencent/WeDLM, Readme.md
  data_hash: 'dfca7a7de99a'
