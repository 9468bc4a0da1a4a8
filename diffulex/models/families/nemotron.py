"""Nemotron-Labs-Diffusion: Ministral 3, trained both to predict the next token and to denoise a block."""

from dataclasses import replace

from diffulex.models.architecture import Architecture, TensorNames
from diffulex.models.config_file import ConfigFile
from diffulex.models.families.llama import llama
from diffulex.models.family import Family
from diffulex.models.rope import QueryGrowth

_NAMES = TensorNames(
    embedding="encoder.embed_tokens", final_norm="encoder.norm", layers="encoder.layers", head="diffusion_head"
)


def _nemotron(config: ConfigFile) -> Architecture:
    plain = replace(llama(config), names=_NAMES, norm_eps=config.number("rms_norm_eps"))
    sections = [config.section(key) for key in ("rope_scaling", "rope_parameters")]
    stating = [section for section in sections if "llama_4_scaling_beta" in section]
    if not stating or stating[0].values["llama_4_scaling_beta"] == 0:
        return plain
    growth = QueryGrowth(
        stating[0].number("llama_4_scaling_beta"), stating[0].whole("original_max_position_embeddings")
    )
    layer = plain.layers[0]
    attention = replace(layer.attention, rope=replace(layer.attention.rope, query_growth=growth))
    return replace(plain, layers=(replace(layer, attention=attention),) * len(plain.layers))


NEMOTRON_DIFFUSION = Family(
    name="nemotron_diffusion",
    architectures=("NemotronLabsDiffusionModel",),
    model_types=("nemotron_labs_diffusion",),
    architecture=_nemotron,
    inert_keys=("dlm_paradigm", "ar_loss_weight", "dlm_loss_weight", "dp_varying_mask_ratio"),
    alignment="no_shift",
    also_shifted=True,
    strategies=("self_speculation", "seeded_block", "autoregressive"),
    draft_adapter="linear_spec_lora",
    stop_tokens=("<|im_end|>",),
)
