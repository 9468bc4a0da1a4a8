# GSM8K without examples, as the LLaDA2 family is asked. For a chat template.
include: gsm8k_boxed.yaml
task: gsm8k_step_by_step
doc_to_text: "{{question}}\nLet's think step by step\n"
filter_list:
  - name: final-answer
    filter: [{function: custom, filter_fn: !function diffulex.bench.tasks.gsm8k.first_candidate }]
  - name: either-of-two
    filter: [{function: custom, filter_fn: !function diffulex.bench.tasks.gsm8k.two_candidates }]
