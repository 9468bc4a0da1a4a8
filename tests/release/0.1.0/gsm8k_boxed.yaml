# GSM8K without examples, scored on the last box. For a chat template. The other tasks here build on this one.
task: gsm8k_boxed
dataset_path: openai/gsm8k
dataset_name: main
test_split: test
output_type: generate_until
num_fewshot: 0
doc_to_text: "{{question}}\nPlease reason step by step, and put your final answer within \\boxed{}."
doc_to_target: !function diffulex.compat.gsm8k.target
generation_kwargs: {until: [], do_sample: false, temperature: 0.0, max_gen_toks: 2048}
filter_list:
  - name: none
    filter: [{function: custom, filter_fn: !function diffulex.compat.gsm8k.last_box }]
process_results: !function diffulex.compat.gsm8k.judge
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}
metadata: {version: 1}
