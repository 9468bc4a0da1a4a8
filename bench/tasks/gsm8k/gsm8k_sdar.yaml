include: gsm8k_diffulex.yaml
task: gsm8k_sdar
