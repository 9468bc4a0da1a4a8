"""The original Diffulex's benchmark package. Importing it registers the lm-eval model "diffulex"."""

from pathlib import Path

import lm_eval.models  # noqa: F401 - lm-eval registers its own models only while it knows none
from lm_eval.api.registry import model_registry

from diffulex import bench

TASKS = str(Path(bench.__file__).parent / "tasks" / "gsm8k")
"""The folder of the GSM8K tasks, for lm-eval's `include_path`."""

if "diffulex" not in model_registry:
    model_registry.register("diffulex", target="diffulex.compat.lm_model:OriginalLM")
