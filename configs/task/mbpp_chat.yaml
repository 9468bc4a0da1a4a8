# @package _global_
# For a chat model, without examples. Runs generated code, so it needs eval.confirm_run_unsafe_code=true.
eval:
  dataset_name: mbpp_chat
  apply_chat_template: true
