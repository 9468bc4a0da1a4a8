# @package _global_
# 256 generated 4x4 puzzles, for a chat model. Its accuracy is the share of blanks that are filled rightly.
eval:
  dataset_name: sudoku
  apply_chat_template: true
