# Dream-v0-Base-7B with the D2F adapter, in D2F's settings for GSM8K. A base model gets no chat template.
format: 1
defaults:
  - model: dream_7b_base_d2f
  - strategy: d2f
  - task: gsm8k_cot
  - _self_
engine:
  block_size: 32
  buffer_size: 8  # all 256 tokens, since the authors' window has no bound
  add_block_threshold: 0.1
  semi_complete_threshold: 0.95
  accept_threshold: 0.9
eval:
  add_bos_token: true
  max_tokens: 256
  temperature: 0
published:
  accuracy: 0.776
  source: github.com/SJTU-DENG-Lab/Discrete-Diffusion-Forcing, README
  data_hash: 'dfca7a7de99a'
