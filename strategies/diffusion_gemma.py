"""DiffusionGemma: a causal context, and a canvas of random tokens that is redrawn until its argmax holds still."""

from dataclasses import dataclass

import torch

from diffulex import Embeds, Forward, Prediction, Sequence, Strategy, Wants, option
from diffulex.contract.engine_options import MAX_BLOCK_SIZE
from diffulex.samplers import best


@dataclass
class Denoising:
    start: int
    """Where the canvas starts. The sequence holds its latest argmax."""
    canvas: list[int]
    steps_left: int
    stored: int
    stable_steps: int = 0
    signal: torch.Tensor | None = None
    """The last step's expected embeddings, on which the model conditions itself."""


@dataclass(frozen=True, kw_only=True)
class DiffusionGemma(Strategy[Denoising]):
    """It has no greedy mode: its own schedule replaces the request's temperature."""

    needs_mask = False
    needs_self_conditioning = True
    rewrites_all = True

    canvas_length: int = option(256, "Positions in a canvas.", low=1, high=MAX_BLOCK_SIZE)
    max_denoising_steps: int = option(48, "Most steps for a canvas.", low=1, high=1024)
    t_max: float = option(0.8, "Temperature of a canvas's first step.", low=0)
    t_min: float = option(0.4, "The temperature falls linearly towards this.", low=0)
    entropy_bound: float = option(0.1, "Keep the surest draws while the entropy before them sums to this.", low=0)
    stability_threshold: int = option(1, "A canvas ends once its argmax has held for this many steps...", low=0)
    confidence_threshold: float = option(0.005, "...and its mean entropy is below this.", low=0)

    def noise(self, seq: Sequence) -> list[int]:
        """A canvas of random tokens, from the request's generator."""
        return seq.rng.choices(range(seq.model.vocab_size), k=self.canvas_length)

    def extent(self, seq: Sequence) -> int:
        return seq.limit + (seq.prompt_len - seq.limit) % self.canvas_length

    def start(self, seq: Sequence) -> Denoising:
        return Denoising(seq.prompt_len, self.noise(seq), self.max_denoising_steps, stored=0)

    def plan(self, seq: Sequence, state: Denoising) -> Forward:
        canvas = range(state.start, state.start + self.canvas_length)
        silence = Embeds(canvas, [()] * len(canvas))
        temperature = self.t_min + (self.t_max - self.t_min) * state.steps_left / self.max_denoising_steps
        return Forward(
            state.stored,
            canvas.stop,
            see=[*range(state.stored + 1, state.start + 1)] + [canvas.stop] * len(canvas),
            predict=canvas,
            final=state.start,
            tokens=seq.tokens[state.stored : state.start] + state.canvas,
            embeds=silence if state.signal is None else Embeds(canvas, state.signal),
            anchor=state.start,
            wants=Wants(temperature=temperature, argmax=True, entropy=True, embedding=True),
        )

    def apply(self, seq: Sequence, state: Denoising, prediction: Prediction) -> None:
        state.stored, state.canvas, state.signal = state.start, self.noise(seq), prediction.embedding
        spent = 0.0
        for position in best(prediction, prediction.token, self.canvas_length, "entropy"):
            if spent > self.entropy_bound:
                break
            state.canvas[position - state.start] = prediction.token[position]
            spent += prediction.entropy[position]
        seq.grow(state.start + self.canvas_length)
        changed = sum(seq.write(position, token) for position, token in prediction.argmax.items())
        state.stable_steps = 0 if changed else state.stable_steps + 1
        state.steps_left -= 1
        confident = sum(prediction.entropy.values()) / self.canvas_length < self.confidence_threshold
        if not state.steps_left or (confident and state.stable_steps >= self.stability_threshold):
            state.start += self.canvas_length
            state.canvas, state.steps_left, state.signal = self.noise(seq), self.max_denoising_steps, None

    def preempt(self, seq: Sequence, state: Denoising) -> None:
        state.stored = 0

    def settled(self, seq: Sequence, state: Denoising) -> int:
        return state.start
