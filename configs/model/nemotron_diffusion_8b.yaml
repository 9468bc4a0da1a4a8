# @package _global_
engine:
  model_path: nvidia/Nemotron-Labs-Diffusion-8B
