# The original's ChatML prompt.
include: gsm8k_boxed.yaml
task: gsm8k_diffulex
doc_to_text: "<|im_start|>user\n{{question}}\nPlease reason step by step, and put your final answer within \\boxed{}.<|im_end|>\n<|im_start|>assistant\n"
generation_kwargs: {until: ["<|im_end|>", "</s>"], do_sample: false, temperature: 0.0, max_gen_toks: 8192}
