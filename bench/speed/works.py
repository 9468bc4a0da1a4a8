"""What is timed. Every step writes a fixed number of tokens, so that all contenders do the same work."""

import random
from dataclasses import dataclass
from typing import Any

from diffulex import Diffulex, SamplingParams

from .shapes import FIRST_WORD

Tokens = list[list[int]]

ENGINE = "diffulex"
GREEDY = "greedy"
FLOOR = "floor"
TRANSFORMERS = "transformers"
TRANSFORMERS_BATCHED = "transformers-batched"
LLAMA_CPP = "llama.cpp"
RIVALS = (TRANSFORMERS, TRANSFORMERS_BATCHED, FLOOR, LLAMA_CPP, GREEDY)


@dataclass(frozen=True, kw_only=True)
class Work:
    requests: int = 1
    answers: int = 1
    """For each request's prompt. More than one are rollouts, which come with their log-probabilities."""
    shared: int = 0
    """Tokens that all prompts start with."""
    prompt: int = 128
    """Tokens of each prompt's own."""
    tokens: int = 64
    block: int = 32
    steps_per_block: int = 8
    full_attention: bool = False
    temperature: float = 0.0
    top_p: float | None = None
    rivals: tuple[str, ...] = (TRANSFORMERS, FLOOR)

    @property
    def length(self) -> int:
        return self.shared + self.prompt + self.tokens

    @property
    def steps(self) -> int:
        return self.tokens // self.block * self.steps_per_block

    def describe(self) -> str:
        requests = "1 request" if self.requests == 1 else f"{self.requests} requests"
        requests += f" of {self.answers} answers" * (self.answers > 1)
        prompt = f"{self.shared} shared + {self.prompt}" if self.shared else self.prompt
        blocks = f"block {self.block} in {self.steps_per_block} steps"
        sampling = f", temperature {self.temperature:g}, top-p {self.top_p or 1:g}" if self.temperature else ""
        return f"{requests}, prompt {prompt}, {self.tokens} tokens, {blocks}{sampling}"

    def prompts(self, vocab_size: int, seed: int) -> Tokens:
        rng, words = random.Random(seed), range(FIRST_WORD, vocab_size)
        shared = rng.choices(words, k=self.shared)
        return [shared + rng.choices(words, k=self.prompt) for _ in range(self.requests)]

    def options(self) -> dict[str, Any]:
        """For `Diffulex`."""
        strategy = {"decoding_strategy": "block", "accept_threshold": None}
        return {
            **({"decoding_strategy": "semi_ar"} if self.full_attention else strategy),
            "block_size": self.block,
            "steps_per_block": self.steps_per_block,
            "max_model_len": self.length,
            "max_num_reqs": self.requests * self.answers,
        }

    def params(self) -> SamplingParams:
        logprobs = 0 if self.answers > 1 else None
        return SamplingParams(
            self.temperature, self.tokens, ignore_eos=True, n=self.answers, logprobs=logprobs, top_p=self.top_p
        )

    def generate(self, llm: Diffulex, prompts: Tokens) -> Tokens:
        outputs = llm.generate(prompts, self.params(), use_tqdm=False)
        if errors := [output.error for output in outputs if output.error]:
            raise RuntimeError(f"A request of the benchmark failed: {errors[0]}")
        return [output.token_ids for output in outputs]


WORKS = {
    "block-32": Work(),
    "sampled": Work(temperature=1.0, top_p=0.95, rivals=(GREEDY, TRANSFORMERS)),
    "rollouts": Work(
        requests=4, answers=8, tokens=32, steps_per_block=4, temperature=1.0, top_p=0.95, rivals=(TRANSFORMERS_BATCHED,)
    ),
    "block-4": Work(block=4, steps_per_block=2),
    "shared-prefix": Work(requests=16, shared=640, prompt=64, rivals=(TRANSFORMERS, TRANSFORMERS_BATCHED, FLOOR)),
    "full-attention": Work(block=64, steps_per_block=4, full_attention=True, rivals=(TRANSFORMERS, FLOOR, LLAMA_CPP)),
    "ten-requests": Work(requests=10, rivals=()),
    "batch": Work(requests=4, prompt=32, rivals=(TRANSFORMERS_BATCHED, FLOOR)),
}
