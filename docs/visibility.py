"""Draws images/visibility.png from the plans of real requests. Run it as `python docs/visibility.py`."""

import warnings
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from diffulex import Diffulex, DiffulexWarning, Forward, Prediction, SamplingParams, Sequence
from diffulex.plugins import registry

PROMPT, SIZE = 6, 20
ONE_A_STEP = {"block_size": 4, "accept_threshold": 1.0}
WINDOW = {**ONE_A_STEP, "buffer_size": 3, "add_block_threshold": 0.25, "semi_complete_threshold": 0.25}
PANELS = [  # title, strategy, options, step
    ("MultiBlock: the prompt and the first block", "block", ONE_A_STEP, 1),
    ("MultiBlock: one block is stored, the next denoised", "block", ONE_A_STEP, 7),
    ("Window: several active blocks", "multi_bd", WINDOW, 4),
    ("Editing: written tokens are predicted too", "edit", {**ONE_A_STEP, "edit_threshold": 1.0}, 6),
    ("Canvas: every row sees every key", "semi_ar", {"block_size": 4}, 6),
    ("StaleCache: a partial step between refreshes", "fast_dllm_v1", ONE_A_STEP, 6),
]
KEYS = {"computed in this forward": "#2a6fbb", "final, from the cache": "#b9c4cf", "stale, from the cache": "#f0a63c"}
TOKENS = {"prompt": "#333333", "written": "#4c9f70", "mask": "white"}


def record(llm: Diffulex, name: str, options: dict[str, Any]) -> list[tuple[Forward, list[int | None]]]:
    """Each step's plan, with the tokens that it ran on."""
    steps = []

    class Recording(registry.find_strategy(name)):
        def apply(self, seq: Sequence, state: Any, prediction: Prediction) -> None:
            steps.append((self.plan(seq, state), seq.draft(0)))
            super().apply(seq, state, prediction)

    params = SamplingParams(0, SIZE - PROMPT, ignore_eos=True, decoding_strategy=Recording, decoding_options=options)
    llm.generate([list(range(40, 40 + PROMPT))], params)
    return steps


def draw(axes: Axes, forward: Forward, tokens: list[int | None]) -> None:
    computed, final, stale = KEYS.values()
    span = range(forward.start, forward.end)
    sees = [forward.see] * len(span) if isinstance(forward.see, int) else forward.see
    for row, see in zip(span, sees, strict=True):
        for key in range(see):
            colour = computed if key in span else final if key < forward.final else stale
            axes.add_patch(Rectangle((key, row), 1, 1, facecolor=colour, edgecolor="white", linewidth=0.6))
    for position, token in enumerate(tokens):
        colour = TOKENS["prompt" if position < PROMPT else "mask" if token is None else "written"]
        for corner in ((position + 0.1, -1.4), (-1.4, position + 0.1)):
            axes.add_patch(Rectangle(corner, 0.8, 0.8, facecolor=colour, edgecolor="#333333", linewidth=0.6))
    axes.plot([SIZE + 0.7] * len(forward.predict), [row + 0.5 for row in forward.predict], "<", color="#c0392b", ms=5)
    axes.add_patch(Rectangle((0, 0), SIZE, SIZE, fill=False, edgecolor="#999999", linewidth=0.6))
    ticks = range(0, SIZE + 1, 4)
    axes.set(xlim=(-1.7, SIZE + 1.5), ylim=(SIZE + 0.2, -1.7), xticks=ticks, yticks=ticks, aspect=1, frame_on=False)
    axes.tick_params(length=0, labelsize=8)


def main() -> None:
    warnings.filterwarnings("ignore", ".*not trained for", DiffulexWarning)
    figure = Figure(figsize=(12, 9), layout="constrained")
    with Diffulex("demo", device="cpu") as llm:
        for axes, (title, name, options, step) in zip(figure.subplots(2, 3).flat, PANELS, strict=True):
            draw(axes, *record(llm, name, options)[step - 1])
            axes.set_title(f"{title}\n({name}, step {step})", fontsize=10)
            axes.set(xlabel="key", ylabel="row")
    legend = [Patch(facecolor=colour, label=f"Key: {label}") for label, colour in KEYS.items()]
    legend += [Patch(facecolor=colour, edgecolor="#333333", label=f"Token: {name}") for name, colour in TOKENS.items()]
    legend.append(Line2D([], [], marker="<", color="#c0392b", linestyle="", label="Predicted position"))
    figure.legend(handles=legend, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(Path(__file__).parent / "images" / "visibility.png", dpi=100)


if __name__ == "__main__":
    main()
