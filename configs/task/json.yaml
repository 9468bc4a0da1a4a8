# @package _global_
# 256 generated notes, from which a chat model extracts a record. Each answer is constrained by its own schema.
eval:
  dataset_name: json_constrained
  apply_chat_template: true
