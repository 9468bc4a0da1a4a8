# @package _global_
# Perplexity on WikiText-2. For a diffusion model it is an upper bound.
eval:
  dataset_name: wikitext
