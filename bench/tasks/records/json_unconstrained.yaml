task: json_unconstrained
custom_dataset: !function diffulex.bench.tasks.records.orders
dataset_kwargs: {seed: 0, size: 256}
test_split: test
output_type: generate_until
doc_to_text: |-
  {{text}}

  Give these facts as one JSON object that follows this schema, and nothing else: {{schema}}
doc_to_target: "{{record}}"
generation_kwargs: {until: [], do_sample: false, max_gen_toks: 96}
filter_list:
  - name: object
    filter: [{function: custom, filter_fn: !function diffulex.bench.tasks.records.first_object }]
process_results: !function diffulex.bench.tasks.records.judge
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}
  - {metric: valid, aggregation: mean, higher_is_better: true}
