# @package _global_
# One missing line, as a gap. Runs generated code, so it needs eval.confirm_run_unsafe_code=true.
eval:
  dataset_name: humaneval_infill
