import pytest
import torch
import transformers

from diffulex import Diffulex, SamplingParams, UsageError
from support import EOS
from support.models import copy_tokenizer


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Qwen3"])
def test_greedy_tokens_equal_those_of_transformers(tmp_path, family):
    torch.manual_seed(0)
    sizes = {"hidden_size": 56, "intermediate_size": 64, "num_attention_heads": 7, "num_key_value_heads": 1}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=320, num_hidden_layers=2, head_dim=8, initializer_range=0.3, eos_token_id=EOS, **sizes
    )
    oracle = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    oracle.save_pretrained(tmp_path)
    copy_tokenizer(tmp_path)
    prompts = [list(range(5, 5 + length)) for length in (1, 9, 40)]
    llm = Diffulex(tmp_path, device="cpu", page_size=4, num_pages=20, max_num_batched_tokens=16)
    for prompt, output in zip(prompts, llm.generate(prompts, SamplingParams(0, 24)), strict=True):
        expected = oracle.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)[
            0, len(prompt) :
        ].tolist()
        assert output.token_ids == [token for token in expected if token != EOS]
        assert output.nfe == len(expected)
    with pytest.raises(UsageError, match="must divide"):
        llm.generate(prompts, SamplingParams(decoding_strategy="fast_dllm_v2", decoding_options={"block_size": 12}))
