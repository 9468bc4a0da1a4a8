# The original's prompt for LLaDA2, and its lenient scorer.
include: gsm8k_boxed.yaml
task: gsm8k_llada2
doc_to_text: "<role>SYSTEM</role>detailed thinking off<|role_end|><role>HUMAN</role>{{question}}\nLet's think step by step\n<|role_end|><role>ASSISTANT</role>"
generation_kwargs: {until: ["<|role_end|>", "</s>"], do_sample: false, temperature: 0.0, max_gen_toks: 8192}
filter_list:
  - name: none
    filter: [{function: custom, filter_fn: !function diffulex.bench.tasks.gsm8k.two_candidates }]
