# @package _global_
# 256 generated puzzles of three numbers, for a chat model.
eval:
  dataset_name: countdown
  apply_chat_template: true
