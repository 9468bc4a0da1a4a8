include: gsm8k_llada2.yaml
task: gsm8k_diffulex_dmax_chat
