"""llama.cpp's diffusion example on the same weights, in Dream's layout."""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import torch

from .shapes import EOS, FIRST_WORD, MASK, Shape, weights_in
from .works import Work

PROGRAM = "llama-diffusion-cli"


def why_not(device: torch.device, dtype: torch.dtype) -> str | None:
    """What keeps llama.cpp out of the comparison, if anything."""
    if device.type != "cpu" or dtype != torch.float32:
        return "it is compared only on a CPU in float32"
    if shutil.which(PROGRAM) is None:
        return f"{PROGRAM} is not on the PATH"
    if importlib.util.find_spec("gguf") is None:
        return "writing its model needs `pip install gguf`"
    return None


class LlamaCpp:
    def __init__(self, shape: Shape, folder: Path, kind: str = "F32") -> None:
        self._model = folder / f"model-{kind}.gguf"
        _write_gguf(shape, folder, self._model, kind)

    def seconds(self, work: Work) -> float:
        """The time that it reports for denoising, which leaves out loading. Its tokens follow a rule of its own."""
        flags = {
            "--model": self._model,
            "--prompt": "a" * (work.shared + work.prompt),  # a token for each byte
            "--ubatch-size": work.length,  # the canvas
            "--ctx-size": work.length,
            "--diffusion-steps": work.steps,
            "--diffusion-eps": 0.001,
            "--temp": 0,
            "--threads": torch.get_num_threads(),
        }
        command = [PROGRAM, *(str(word) for flag in flags.items() for word in flag)]
        run = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
        reported = re.search(r"total time: ([\d.]+)ms", run.stdout + run.stderr)
        if run.returncode or reported is None:
            raise RuntimeError(f"{PROGRAM} gave no time. Its output ends:\n{run.stderr[-2000:]}")
        return work.requests * float(reported[1]) / 1000


def _write_gguf(shape: Shape, folder: Path, path: Path, kind: str) -> None:
    import gguf

    config, writer = shape.config, gguf.GGUFWriter(path, "dream")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_causal_attention(False)

    kinds = [gguf.TokenType.CONTROL] * FIRST_WORD + [gguf.TokenType.BYTE] * 256
    words = ["<eos>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(words + [f"w{index}" for index in range(len(words), config["vocab_size"])])
    writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * (config["vocab_size"] - len(words)))
    writer.add_eos_token_id(EOS)
    writer.add_mask_token_id(MASK)
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    writer.add_chat_template("{% for message in messages %}{{ message.content }}{% endfor %}")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.DREAM, config["num_hidden_layers"])
    for name, tensor in weights_in(folder).items():
        # As in llama.cpp's own files, vectors stay floats, and the vocabulary's matrices keep more than 4 bits.
        stored = "F32" if tensor.dim() == 1 else "Q8_0" if kind == "Q4_0" and ".layers." not in name else kind
        blocks = gguf.quants.quantize(tensor.float().numpy(), raw := gguf.GGMLQuantizationType[stored])
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")) or name, blocks, raw_dtype=raw)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
