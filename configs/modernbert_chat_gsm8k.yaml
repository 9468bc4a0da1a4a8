# ModernBERT tuned to chat, in dLLM's settings: eight examples, and one token for each step.
format: 1
defaults:
  - model: modernbert_large_chat
  - strategy: semi_ar
  - task: gsm8k_cot
  - _self_
engine:
  block_size: 32
  steps_per_block: 32
eval:
  apply_chat_template: true
  num_fewshot: 8
  max_tokens: 256
  temperature: 0
published:
  accuracy: 0.093
  source: github.com/ZHZisZZ/dllm, examples/bert/README.md
  data_hash: 'dfca7a7de99a'
