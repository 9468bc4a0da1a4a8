# @package _global_
# The questions of task=json, with the schema only in the prompt.
eval:
  dataset_name: json_unconstrained
  apply_chat_template: true
