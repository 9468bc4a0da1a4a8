"""Draws attention.png: what one block of the bundled model looks at while it fills."""

import matplotlib.pyplot as plt
import torch

from diffulex import Diffulex, SamplingParams

question = "Eva owns 11 pens. She triples the pile, wins 4 and then drops 6. How many pens does Eva have?"
params = SamplingParams(temperature=0, max_tokens=128, output_attentions=[2], output_hidden_states=[-1])
with Diffulex("demo", accept_threshold=None) as llm:  # without a threshold, a step writes one token
    [output] = llm.generate([f"Question: {question}\nAnswer:"], params)
    tokenizer, mask_id = llm.tokenizer, llm.config.model.mask_token_id

# The model decodes in blocks of 16. That of positions 32 to 47 holds most of the arithmetic.
steps = [step for step in output.activations if step.positions[-1] == 47]
shown = [steps[0], steps[len(steps) // 2], steps[-1]]

figure, panels = plt.subplots(len(shown), figsize=(9, 11), layout="constrained")
for panel, step in zip(panels, shown, strict=True):
    labels = ["·" if token == mask_id else tokenizer.decode([token]).replace("\n", "↵") for token in step.input_ids]
    weights = step.attentions[2][:, -16:].mean(0)  # the block's rows, averaged over the heads
    image = panel.imshow(weights, vmin=0, vmax=0.5, cmap="Blues", aspect="auto")
    panel.set_xticks(range(len(labels)), labels, rotation=90, fontsize=8)
    panel.set_yticks(range(16), labels[-16:], fontsize=8)
    panel.set_title(f"Step {step.step}", loc="left")
figure.colorbar(image, ax=panels, shrink=0.4, label="attention weight", extend="max")
figure.savefig("attention.png", dpi=90)

print("How close position 47's final hidden state is, in each step, to that in the block's last:")
states = torch.stack([step.hidden_states[-1][step.positions.index(47)] for step in steps])
print(torch.cosine_similarity(states, states[-1:]))
