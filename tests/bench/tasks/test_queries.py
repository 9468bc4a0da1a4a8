"""Which tokens a prompt and a choice get, whatever the tokenizer adds or merges."""

import itertools
import shutil
from statistics import fmean

import pytest
import torch
import transformers
from lm_eval.api.instance import Instance
from tokenizers import Tokenizer, models, normalizers, processors

from diffulex import Diffulex
from diffulex.bench.adapter import DiffulexLM
from diffulex.bench.config.settings import EvalOptions
from diffulex.bench.tasks.queries import Translator
from support import MASK, checkpoint, load

PIECES = ["<s>", "</s>", "▁", "\n", ".", "a", "b", "c", "ab", "▁a", "▁b", "▁c", ".\n"]
MERGES = [("a", "b"), ("▁", "a"), ("▁", "b"), ("▁", "c"), (".", "\n")]


def pieces(frame, request_type, *args, **options):
    """Under a tokenizer that starts each text with a space, as SentencePiece does."""
    backend = Tokenizer(models.BPE({piece: id for id, piece in enumerate(PIECES)}, MERGES))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing(single=frame, special_tokens=[("<s>", 0), ("</s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    translator = Translator(load("llada").config, tokenizer, EvalOptions(**options))
    (query,) = translator.queries([Instance(request_type, {}, args, 0)])
    own = query.params.decoding_options or {}
    parts = query.prompt_ids, own.get("continuation", ()), own.get("closing", ())
    return [" ".join(PIECES[id] for id in part) for part in parts]


@pytest.mark.parametrize("frame", ["$A", "<s> $A", "$A </s>", "<s> <s> $A </s> </s>"])
@pytest.mark.parametrize(
    ("context", "choice", "prompt", "own"),
    [
        ("a", " c", "▁a", "▁c"),
        ("a ", "c", "▁a", "▁c"),
        ("ca", "b", "▁c a", "b"),
        ("ca", "b c", "▁c a", "b ▁c"),
        ("a.\n", "c", "▁a .\n", "c"),
        ("a.", "\nc", "▁a .", "\n c"),
    ],
)
def test_a_choice_has_its_own_tokens(frame, context, choice, prompt, own):
    opening, closing = frame.split("$A")
    assert pieces(frame, "loglikelihood", context, choice) == [opening + prompt, own, closing.strip()]


def test_a_prompt_is_never_closed_and_a_template_frames_itself():
    frame = "<s> $A </s>"
    assert pieces(frame, "generate_until", "a", {})[0] == "<s> ▁a"
    assert pieces(frame, "loglikelihood", "a", " c", add_bos_token=False) == ["▁a", "▁c", ""]
    assert pieces(frame, "loglikelihood", "", "c") == ["<s>", "▁c", "</s>"]
    assert pieces(frame, "loglikelihood", "a", " c", add_bos_token=True) == ["<s> ▁a", "▁c", "</s>"]
    assert pieces(frame, "loglikelihood", "a", " c", apply_chat_template=True) == ["▁a", "▁c", ""]


@pytest.mark.slow
@torch.inference_mode()
def test_a_masked_lm_scores_a_choice_within_its_frame(tmp_path):
    folder = shutil.copytree(checkpoint("modernbert"), tmp_path / "model", copy_function=shutil.copyfile)
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    frame = [(backend.id_to_token(id), id) for id in (317, 318)]
    backend.post_processor = processors.TemplateProcessing([frame[0][0], "$A", frame[1][0]], special_tokens=frame)
    backend.save(str(folder / "tokenizer.json"))
    model, context = transformers.AutoModelForMaskedLM.from_pretrained(folder), "Which one?\nAnswer:"

    def bound(choice):
        ids = torch.tensor(backend.encode(context + choice).ids)
        own = range(len(backend.encode(context).ids) - 1, len(ids) - 1)

        def step(masked):
            logits = model(ids.index_fill(0, torch.tensor(masked), MASK)[None]).logits[0]
            return logits[masked[0]].log_softmax(-1)[ids[masked[0]]].item()

        return fmean(sum(step(order[i:]) for i in range(len(order))) for order in itertools.permutations(own))

    choices = ["A", "B", "XYZ"]
    with Diffulex(str(folder)) as llm:
        found = DiffulexLM(llm).loglikelihood([Instance("loglikelihood", {}, (context, each), 0) for each in choices])
    assert [logprob for logprob, _ in found] == pytest.approx(list(map(bound, choices)), abs=2e-3)
