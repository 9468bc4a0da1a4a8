# Nemotron-Labs-Diffusion-8B in its authors' recommended mode. The draft adapter loads with the model.
format: 1
defaults:
  - model: nemotron_diffusion_8b
  - strategy: self_speculation
  - task: gsm8k_boxed
  - _self_
engine:
  block_size: 32
  draft_threshold: 0
eval:
  apply_chat_template: true
  max_tokens: 2048
  temperature: 0
published:
  accuracy: 0.9378
  source: github.com/NVlabs/Nemotron-Labs-Diffusion, the README's sample run
  data_hash: 'dfca7a7de99a'
