"""Chooses the runner for a model on one device."""

from diffulex.config import Config
from diffulex.engine.run.decoder_runner import DecoderRunner
from diffulex.engine.run.module_runner import ModuleRunner
from diffulex.engine.run.runner import Runner
from diffulex.engine.run.weights_fit import check_weights_fit
from diffulex.models.torch_module import ModuleArchitecture


def start_runner(config: Config) -> Runner:
    if isinstance(config.model.architecture, ModuleArchitecture):
        return ModuleRunner(config)
    check_weights_fit(config)
    return DecoderRunner(config)
