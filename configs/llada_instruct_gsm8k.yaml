# LLaDA-8B-Instruct with the D2F adapter, in D2F's settings for GSM8K.
format: 1
defaults:
  - model: llada_8b_instruct_d2f
  - strategy: d2f
  - task: gsm8k
  - _self_
engine:
  block_size: 64
  buffer_size: 8  # all 512 tokens, since the authors' window has no bound
  add_block_threshold: 0.7
  semi_complete_threshold: 0.95
  accept_threshold: 0.9
eval:
  num_fewshot: 4
  apply_chat_template: true
  max_tokens: 512
  temperature: 0
published:
  accuracy: 0.773
  source: github.com/SJTU-DENG-Lab/Discrete-Diffusion-Forcing, README
  data_hash: 'dfca7a7de99a'
  script:
    eval.extra_bos_token: true
