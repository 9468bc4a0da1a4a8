# @package _global_
# For a chat model. Runs generated code, so it needs eval.confirm_run_unsafe_code=true.
eval:
  dataset_name: humaneval_chat
  apply_chat_template: true
