import json
import shutil

import pytest
from tokenizers import Tokenizer, pre_tokenizers
from transformers import AutoTokenizer

from diffulex.contract.errors import DiffulexWarning, UsageError
from diffulex.loading import load_tokenizer
from support.models import CHECKPOINTS, GOLDEN, copy_of, edit_json, inspect

pytestmark = pytest.mark.filterwarnings("error::diffulex.DiffulexWarning", "ignore:`rope_scaling` is deprecated")

DREAM_BPE = GOLDEN / "tokenizers" / "dream-bpe"


def checkpoint(tmp_path, name, *, added=(), declared=..., **config):
    """A golden checkpoint with the published vocabulary size, and `added` tokens from id 320 on."""
    folder = copy_of(CHECKPOINTS / name, tmp_path)
    edit_json(folder / "config.json", **{"vocab_size": 160_000, "embedding_size": ..., "mask_token_id": ...} | config)
    edit_json(folder / "tokenizer_config.json", mask_token=declared)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def mask_of(folder, **options):
    info = inspect(folder, **options)
    return info.mask_token_id, info.origins["mask_token_id"]


def test_the_option_wins_over_config_and_tokenizer(tmp_path):
    folder = checkpoint(tmp_path, "llada", declared="<|mask|>", mask_token_id=7)
    with pytest.warns(DiffulexWarning, match="mask id 0.*config.json says 7 and the tokenizer says 319"):
        assert mask_of(folder, mask_token_id=0) == (0, "the mask_token_id option")
    with pytest.warns(DiffulexWarning, match="mask id 7.*the tokenizer says 319"):
        assert mask_of(folder) == (7, "config.json")


def test_an_option_that_equals_the_familys_default_still_wins(tmp_path):
    folder = checkpoint(tmp_path, "sdar", declared="<|mask|>")
    assert mask_of(folder) == (319, "the tokenizer")
    with pytest.warns(DiffulexWarning, match="the tokenizer says 319"):
        assert mask_of(folder, mask_token_id=151669) == (151669, "the mask_token_id option")


def test_a_mask_that_the_tokenizer_holds_but_does_not_declare(tmp_path):
    assert mask_of(checkpoint(tmp_path, "fast-dllm-v2", added=["|<MASK>|"])) == (320, "the tokenizer")


def test_the_familys_default_comes_last(tmp_path):
    assert mask_of(checkpoint(tmp_path, "sdar")) == (151669, "the default of sdar")


def test_no_source_gives_no_mask(tmp_path):
    assert mask_of(checkpoint(tmp_path, "sdar", vocab_size=320))[0] is None


def test_a_mask_outside_the_vocabulary(tmp_path):
    with pytest.raises(UsageError, match="mask id 320, from the mask_token_id option, is outside"):
        inspect(CHECKPOINTS / "sdar", mask_token_id=320)
    with pytest.raises(UsageError, match=r"mask id 160000, from config\.json, is outside"):
        inspect(checkpoint(tmp_path, "sdar", mask_token_id=160_000))


@pytest.mark.parametrize(("name", "end_of_turn"), [("llada", "<|eot_id|>"), ("dream", "<|im_end|>")])
def test_stop_ids_come_from_every_source(tmp_path, name, end_of_turn):
    folder = checkpoint(tmp_path, name, added=["<|other|>", end_of_turn], eos_token_id=1)
    edit_json(folder / "generation_config.json", eos_token_id=[2, 3])
    # An absent token must not turn into the unknown token's id.
    edit_json(folder / "tokenizer_config.json", unk_token="<|other|>")
    info = inspect(folder)
    assert info.stop_ids == {1, 2, 3, 318, 321}
    assert (info.num_tokens, info.vocab_size) == (322, 160_000)


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_dreams_layout_gives_the_authors_ids(tmp_path, line_end):
    files = copy_of(DREAM_BPE, tmp_path)
    (files / "merges.txt").write_bytes((DREAM_BPE / "merges.txt").read_bytes().replace(b"\n", line_end))
    info = inspect(checkpoint(tmp_path, "dream"), tokenizer_path=files)
    tokenizer = load_tokenizer(info)
    for case in json.loads((DREAM_BPE / "cases.json").read_text(encoding="utf-8"))["cases"]:
        assert tokenizer.encode(case["text"]) == case["ids"]
        assert tokenizer.backend_tokenizer.decode(case["ids"], skip_special_tokens=False) == case["decoded"]
    assert (info.mask_token_id, info.stop_ids, info.num_tokens) == (424, {318, 420, 422}, 425)
    assert tokenizer.bos_token_id == 423


def test_sdars_layout_which_spells_its_mask_in_two_ways(tmp_path):
    folder = checkpoint(tmp_path, "sdar")
    (folder / "tokenizer.json").unlink()
    for name in ("vocab.json", "merges.txt"):
        shutil.copyfile(DREAM_BPE / name, folder / name)
    config = (DREAM_BPE / "tokenizer_config.json").read_text().replace("<|mask|>", "<|MASK|>")
    (folder / "tokenizer_config.json").write_text(config.replace("DreamTokenizer", "Qwen2Tokenizer"))
    edit_json(folder / "added_tokens.json", **{"<MASK>": 424})
    edit_json(folder / "special_tokens_map.json", mask_token="<MASK>")
    (folder / "chat_template.jinja").write_text("<|im_start|>{{ messages[0].content }}")
    info = inspect(folder)
    assert (info.mask_token_id, info.num_tokens) == (424, 425)
    chat = load_tokenizer(info).apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    assert chat == "<|im_start|>Hi"


def assert_as_transformers(folder):
    ours, theirs = load_tokenizer(inspect(folder)), AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    text = "The  12 answers, née <|mask|>\n"
    assert ours.encode(text) == theirs.encode(text)
    assert ours.get_vocab() == theirs.get_vocab()
    assert (ours.special_tokens_map, ours.chat_template) == (theirs.special_tokens_map, theirs.chat_template)
    return ours


@pytest.mark.parametrize("model_type", ["sdar", "llama", "qwen2"])
@pytest.mark.parametrize("named", ["GPT2Tokenizer", "LlamaTokenizerFast", "PreTrainedTokenizerFast", "Unheard"])
def test_a_class_may_rebuild_the_tokenizer_as_in_transformers(tmp_path, model_type, named):
    folder = copy_of(CHECKPOINTS / "sdar", tmp_path)
    saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split("e", "isolated"), saved.pre_tokenizer])
    saved.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", tokenizer_class=named)
    not_stock = dict.fromkeys(("architectures", "auto_map", "fuse_cross_entropy", "max_window_layers"), ...)
    edit_json(folder / "config.json", model_type=model_type, use_sliding_window=..., **not_stock)
    assert_as_transformers(folder)


def test_named_templates_and_a_versioned_file(tmp_path):
    folder = copy_of(CHECKPOINTS / "sdar", tmp_path)
    tokenizer = load_tokenizer(inspect(folder))
    tokenizer.chat_template = {"default": "plain", "tool_use": "with tools"}
    tokenizer.save_pretrained(folder)
    (folder / "tokenizer.json").rename(folder / "tokenizer.4.0.0.json")
    edit_json(folder / "tokenizer_config.json", fast_tokenizer_files=["tokenizer.4.0.0.json"])
    assert assert_as_transformers(folder).chat_template["tool_use"] == "with tools"


def test_vocabularies_without_a_tokenizer_json(tmp_path):
    folder = checkpoint(tmp_path, "sdar")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    for name in ("vocab.json", "merges.txt"):
        shutil.copyfile(DREAM_BPE / name, folder / name)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert_as_transformers(folder)

    (folder / "merges.txt").unlink()
    with pytest.raises(UsageError, match="Set tokenizer_path"):
        inspect(folder)

    (folder / "vocab.json").unlink()
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\nanswer\n##s\n")
    edit_json(folder / "tokenizer_config.json", tokenizer_class="BertTokenizer")
    assert assert_as_transformers(folder).encode("The answers") == [2, 5, 6, 7, 3]


def test_a_tokenizers_own_truncation_and_padding_are_off(tmp_path):
    folder, text = copy_of(CHECKPOINTS / "sdar", tmp_path), "one two three four five"
    saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
    expected = saved.encode(text).ids
    saved.enable_truncation(3)
    saved.enable_padding(length=64)
    saved.save(str(folder / "tokenizer.json"))
    tokenizer = load_tokenizer(inspect(folder))
    assert tokenizer.backend_tokenizer.encode(text).ids == tokenizer.encode(text) == expected


def test_a_missing_or_unusable_tokenizer(tmp_path):
    folder = copy_of(CHECKPOINTS / "sdar", tmp_path)
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(UsageError, match=r"tokenizer of .* can't be loaded"):
        inspect(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(UsageError, match="Set tokenizer_path"):
        inspect(folder)
    assert inspect(folder, tokenizer_path=CHECKPOINTS / "dream").mask_token_id == 319

    other = copy_of(DREAM_BPE, tmp_path)
    edit_json(other / "tokenizer_config.json", tokenizer_class="Own")
    with pytest.raises(UsageError, match=r"can't be loaded.*Set tokenizer_path"):
        inspect(folder, tokenizer_path=other)
