"""GRPO on the bundled model: a LoRA learns to answer in one forward a block. The engine samples, and peft trains.

python examples/grpo.py --seed 0
"""

import argparse
from itertools import islice
from random import getrandbits

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import Qwen3Config, Qwen3ForCausalLM, set_seed

from diffulex import Diffulex, Output, SamplingParams
from diffulex.bench.demo.problems import Problem, generate_problems

BLOCK, GROUP, PROMPTS, BATCH = 16, 8, 32, 16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--rounds", type=int, default=80)
parser.add_argument("--problems", type=int, default=1000, help="Held-out problems to score. The first 200 are bundled.")
args = parser.parse_args()
set_seed(args.seed)

llm = Diffulex("demo", device="cpu", block_size=BLOCK, accept_threshold=0)
folder, mask = llm.config.model.location.folder, llm.config.model.mask_token_id
# SDAR computes what Qwen3 does, under another attention mask.
base = Qwen3ForCausalLM.from_pretrained(folder, config=Qwen3Config.from_json_file(folder / "config.json"))
policy = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
optimizer = torch.optim.AdamW(policy.parameters(), lr=5e-4)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.2, args.rounds)
llm.load_adapter("policy", policy)


def answer(problems: list[Problem], params: list[SamplingParams]) -> tuple[list[list[int]], list[Output], torch.Tensor]:
    """For each answer, its prompt and its reward: 1 if the final number is right."""
    prompts = [llm.tokenizer.encode(f"Question: {problem.question}\nAnswer:") for problem in problems]
    outputs = list(llm.generate(prompts, params, use_tqdm=False))
    endings = [problem.answer.partition("\n")[2] for problem in problems for _ in range(params[0].n)]
    rewards = [float(output.text.endswith(ending)) for output, ending in zip(outputs, endings, strict=True)]
    return [prompt for prompt in prompts for _ in range(params[0].n)], outputs, torch.tensor(rewards)


def score(label: str) -> None:
    problems = list(islice(generate_problems("test"), args.problems))
    greedy = answer(problems, [SamplingParams(0, 80, adapter="policy")] * len(problems))[2]
    sampled = answer(problems, [SamplingParams(1, 80, adapter="policy", seed=i) for i in range(len(problems))])[2]
    print(f"{label}: sampled {sampled.mean():.1%}, greedy {greedy.mean():.1%}, first 200 {greedy[:200].mean():.1%}")


def replay(prompt: list[int], output: Output) -> torch.Tensor:
    """The text, and then each step's block as that step saw it. A row is (input, position, step, token written)."""
    ids, steps = prompt + output.completion_ids, [0] * len(prompt) + (output.step_map or [])
    rows = [(token, position, 0, -100) for position, token in enumerate(ids[: (len(ids) - 1) // BLOCK * BLOCK])]
    for step in sorted(set(steps) - {0}):
        start = steps.index(step) // BLOCK * BLOCK
        for position in range(start, start + BLOCK):
            token, written = (ids[position], steps[position]) if position < len(ids) else (mask, step + 1)
            rows.append((token if written < step else mask, position, step, token if written == step else -100))
    return torch.tensor(rows)


def logprobs(replays: list[torch.Tensor]) -> torch.Tensor:
    """For each answer, the sum of its tokens' log-probabilities, from one forward over all its steps."""
    ids, positions, steps, written = pad_sequence(replays, batch_first=True, padding_value=-100).unbind(-1)
    blocks = positions // BLOCK
    earlier_text = (steps[:, None] == 0) & (blocks[:, None] < blocks[:, :, None])
    own_block = (steps[:, None] == steps[:, :, None]) & (blocks[:, None] == blocks[:, :, None])
    logits = policy(
        ids.clamp(min=0), (earlier_text | own_block)[:, None], position_ids=positions, use_cache=False
    ).logits
    return -torch.nn.functional.cross_entropy(logits.mT, written, reduction="none").sum(1)


score("Before")
training = generate_problems("train", args.seed)
for round in range(args.rounds):
    params = [
        SamplingParams(1, 80, n=GROUP, logprobs=0, adapter="policy", seed=getrandbits(48)) for _ in range(PROMPTS)
    ]
    prompts, outputs, rewards = answer(list(islice(training, PROMPTS)), params)
    groups = rewards.view(PROMPTS, GROUP)
    advantages = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).flatten()
    # Equal answers are scored once, and a group with equal rewards teaches nothing.
    texts = [(*prompt, *output.completion_ids) for prompt, output in zip(prompts, outputs, strict=True)]
    advantages *= torch.tensor([texts.count(text) * (texts.index(text) == i) for i, text in enumerate(texts)])
    for chosen in advantages.nonzero()[:, 0].split(BATCH):
        ours = logprobs([replay(prompts[index], outputs[index]) for index in chosen])
        engines = torch.tensor([sum(outputs[index].logprobs or []) for index in chosen])
        torch.testing.assert_close(ours.detach(), engines, atol=0.02, rtol=0)
        (-(advantages[chosen] * ours).sum() / len(outputs)).backward()
    torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    llm.update_weights(policy, adapter="policy")
    print(f"Round {round + 1}: the sampled answers' mean reward is {rewards.mean():.2f}")
score("After")
