"""A tiny DiffusionGemma from transformers, which is the oracle for that family."""

import torch

from support.models import copy_tokenizer

TEXT_CONFIG = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "sliding_window": 12,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
    "use_bidirectional_attention": "vision",
    "pad_token_id": 316,
    "bos_token_id": 317,
    "eos_token_id": 318,
}
# Without a stub, transformers builds a vision tower of 167M parameters.
VISION_CONFIG = {
    "model_type": "gemma4_vision",
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 0,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "patch_size": 2,
    "position_embedding_size": 4,
}
CANVAS = 8
# Self-conditioning feeds rounding noise back, and larger gains make whole generations diverge.
GAINS = {
    "q_norm.weight": 0.5,
    "k_norm.weight": 0.5,
    "post_attention_layernorm.weight": 0.6,
    "post_feedforward_layernorm.weight": 0.6,
    "self_conditioning.down_proj.weight": 0.3,
    ".norm.weight": 4.0,
}


@torch.no_grad()
def build_gemma(folder, seed=0):
    """Save the checkpoint, with the golden tokenizer, in `folder` (a Path). Returns transformers' model."""
    from transformers import DiffusionGemmaConfig, DiffusionGemmaForBlockDiffusion

    config = DiffusionGemmaConfig(
        canvas_length=CANVAS, text_config=dict(TEXT_CONFIG), vision_config=dict(VISION_CONFIG)
    )
    model = DiffusionGemmaForBlockDiffusion(config).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.copy_(noise * parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 1 + 0.2 * noise)
        parameter.mul_(next((gain for suffix, gain in GAINS.items() if name.endswith(suffix)), 1.0))
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.2, generator=generator)
    model.save_pretrained(folder)
    copy_tokenizer(folder)
    return model
