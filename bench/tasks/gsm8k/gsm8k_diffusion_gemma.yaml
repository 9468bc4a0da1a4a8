# The original's prompt for DiffusionGemma, with an empty thought.
include: gsm8k_llada2.yaml
task: gsm8k_diffusion_gemma
doc_to_text: "<bos><|turn>user\n{{question}}\nPlease reason step by step, and put your final answer within \\boxed{}.<turn|>\n<|turn>model\n<|channel>thought\n<channel|>\n"
generation_kwargs: {until: ["<turn|>", "<|turn>", "<eos>"], do_sample: false, temperature: 0.0, max_gen_toks: 8192}
