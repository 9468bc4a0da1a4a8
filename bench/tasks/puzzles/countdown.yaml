task: countdown
custom_dataset: !function diffulex.bench.tasks.puzzles.countdowns
dataset_kwargs: {seed: 0, size: 256}
test_split: test
output_type: generate_until
doc_to_text: |-
  Combine the numbers below with +, -, * and / into an expression that equals the target. Every number must appear once.
  Work it out between <reasoning> and </reasoning>. Then give the expression alone, with no equals sign, as
  <answer>\boxed{...}</answer>.

  Numbers: [{{ input | replace(' ', '') | replace(',', ', ') }}]
  Target: {{output}}
doc_to_target: "{{output}}"
gen_prefix: <reasoning>
generation_kwargs: {until: [], do_sample: false, max_gen_toks: 256}
filter_list:
  - name: expression
    filter: [{function: custom, filter_fn: !function diffulex.bench.tasks.puzzles.expression }]
process_results: !function diffulex.bench.tasks.puzzles.judge_countdown
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}
