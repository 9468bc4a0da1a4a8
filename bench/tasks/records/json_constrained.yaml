include: json_unconstrained.yaml
task: json_constrained
generation_kwargs: {until: [], do_sample: false, max_gen_toks: 96, structured_outputs: {json: "{{schema}}"}}
