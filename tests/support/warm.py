"""Imported once by the process that test servers are forked from, which spares each of them seconds of set-up."""

import gc
import os

import peft  # noqa: F401
import pytest  # noqa: F401
import torch

import diffulex.bench.config
import diffulex.compat.server_flags
import diffulex.server.process  # noqa: F401
import support.server

os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a fork keeps no thread
torch.set_num_threads(1)
support.load("sdar").exit()
gc.freeze()
