# SDAR-8B-Chat, with its authors' dynamic decoding.
format: 1
defaults:
  - model: sdar_8b_chat
  - strategy: block
  - task: gsm8k_boxed
  - _self_
engine:
  block_size: 4
  accept_threshold: 0.95
  max_model_len: 4608
eval:
  apply_chat_template: true
  max_tokens: 4096
  temperature: 0
published:
  accuracy: 0.913
  source: github.com/JetAstra/SDAR, assets/table1.png
  data_hash: 'dfca7a7de99a'
