"""A few steps of LoRA on GSM8K under a chat template of our own, saved as any trainer saves them.

python examples/fine_tune.py HuggingFaceTB/SmolLM2-135M-Instruct ./gsm8k ./my-tune
"""

import sys

from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

TEMPLATE = (
    "{% for message in messages %}"
    "### {{ message.role | capitalize }}\n{{ message.content }}{{ eos_token if message.role == 'assistant' }}\n\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}### Assistant\n{% endif %}"
)

base, data, output = sys.argv[1:]
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(base)
tokenizer.chat_template = TEMPLATE


def encode(row: dict[str, str]) -> dict[str, list[int]]:
    turns = [
        {"role": "user", "content": f"Question: {row['question']}\nAnswer:"},
        {"role": "assistant", "content": row["answer"]},
    ]
    ids = tokenizer.apply_chat_template(turns, return_dict=True)["input_ids"]
    return {"input_ids": ids, "labels": ids}


lora = LoraConfig(r=8, target_modules="all-linear", modules_to_save=["embed_tokens", "lm_head"], task_type="CAUSAL_LM")
model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype="float32"), lora)
arguments = TrainingArguments(
    output, max_steps=12, save_steps=6, per_device_train_batch_size=1, learning_rate=3e-4, report_to="none"
)
examples = load_dataset(data, "main", split="train[:12]").map(encode)
trainer = Trainer(model, arguments, train_dataset=examples, processing_class=tokenizer)
trainer.train()
trainer.save_model()
