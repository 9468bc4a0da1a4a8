# LLaDA2.0-mini, with its authors' decoding defaults.
format: 1
defaults:
  - model: llada2_mini
  - strategy: block
  - task: gsm8k_step_by_step
  - _self_
engine:
  block_size: 32
  accept_threshold: 0.95
eval:
  apply_chat_template: true
  max_tokens: 2048
  temperature: 0
published:
  accuracy: 0.9424
  source: github.com/inclusionAI/LLaDA2.X, tech_report.pdf
  data_hash: 'dfca7a7de99a'
