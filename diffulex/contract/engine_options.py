"""The engine's own options. A strategy declares its options in its own file."""

from dataclasses import dataclass
from typing import Literal

from diffulex.contract.options import Checked, option

DType = Literal["float32", "bfloat16", "float16"]

MAX_BLOCK_SIZE = 1024
"""How far a request's last block may reach past `max_model_len`. Memory is sized for that."""


@dataclass(frozen=True, kw_only=True)
class WeightOptions(Checked):
    """Which weights are held, where and how. A change in any other option leaves them loaded."""

    model_name: str | None = option(None, "Model family, if it is not to be detected from config.json.")
    revision: str | None = option(None, "Branch, tag or commit of a model on the Hub.")
    lora_path: str | None = option(None, "Hub id or folder of a PEFT LoRA adapter.")
    pre_merge_lora: bool = option(False, "Add the adapter into the weights when loading. Changes rounding only.")
    device: str | None = option(None, "cpu, cuda, cuda:N or mps. By default cuda if there is one.")
    dtype: DType | None = option(None, "By default float32 on a CPU, and the checkpoint's on a GPU.")
    quantization: Literal["int8", "fp8"] | None = option(
        None, "Hold a float checkpoint's matrices in 8 bits. A quantised checkpoint needs no option."
    )
    quantize_activations: bool | None = option(
        None, "Round what 8-bit layers multiply to 8 bits too. By default only on a GPU, where the checkpoint asks."
    )
    kernels: Literal["torch", "triton", "c"] | None = option(
        None, "By default triton on CUDA, else c if it can run, else torch."
    )
    tune_kernels: bool | None = option(
        None, "Time each op's candidates at the first start, and keep the fastest. By default on CUDA only."
    )
    tensor_parallel_size: int = option(1, "Devices that share one copy of the model.", low=1)
    data_parallel_size: int = option(1, "Copies of the model. Needs the `ray` extra.", low=1)
    ray_address: str | None = option(None, "Ray cluster to join. By default a local Ray is started.")


@dataclass(frozen=True, kw_only=True)
class EngineOptions(WeightOptions):
    """What the user asked for. None means: work it out from the checkpoint and the machine."""

    tokenizer_path: str | None = option(None, "Hub id or folder of the tokenizer, if not the adapter's or the model's.")
    mask_token_id: int | None = option(None, "Id of the mask token. Wins over the checkpoint and tokenizer.", low=0)
    max_model_len: int | None = option(None, "Most tokens of prompt plus output. By default up to 4096.", low=2)
    max_num_reqs: int = option(128, "Most requests that run at once.", low=1)
    max_num_batched_tokens: int = option(4096, "Most positions in one forward.", low=1)
    num_pages: int | None = option(None, "Pages in the K/V pool. By default sized from free memory.", low=1)
    page_size: int = option(32, "Positions in a K/V page.", low=1)
    kv_cache_dtype: Literal["auto", "int8"] = option("auto", "int8 holds K/V in 8 bits. auto is the model's dtype.")
    gpu_memory_utilization: float = option(0.9, "Share of GPU memory that the engine may fill.", low=0.01, high=1)
    enable_prefix_caching: bool = option(True, "Share the K/V of equal prefixes between requests.")
    speculative_steps: int = option(0, "Guessed steps in each forward. They change no token. 0 is off.", low=0, high=64)
    enforce_eager: bool = option(False, "Turn CUDA graphs off.")
