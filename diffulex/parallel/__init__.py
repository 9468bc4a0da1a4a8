"""Puts an engine on one device or on several.

The imports wait until they are needed, since the process that drives Ray comes through here and has no use for torch.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from diffulex.contract.errors import UsageError

if TYPE_CHECKING:
    from diffulex.config import Config
    from diffulex.engine.engine import Backend, Engine


def start_backend(config: "Config", tokenizer: Any) -> "Backend":
    if config.options.data_parallel_size == 1 and config.options.ray_address is None:
        return start_engine(config, tokenizer)

    if not all(find_spec(name) for name in ("ray", "cloudpickle")):
        raise UsageError("data_parallel_size and ray_address need Ray. Run `pip install 'diffulex[ray]'`.")

    from diffulex.engine.run.weights_fit import check_weights_fit
    from diffulex.parallel.data.dispatch import Replicas
    from diffulex.parallel.data.link import RayLink
    from diffulex.parallel.devices import check_devices

    if config.options.ray_address is None and config.options.device == "cpu":  # elsewhere each replica looks for itself
        check_devices(config)  # first, or the advice on memory could name a size that is refused too
        check_weights_fit(config, copies=config.options.data_parallel_size)
    return Replicas(config, tokenizer, RayLink(config))


def start_engine(config: "Config", tokenizer: Any) -> "Engine":
    """One copy of the model, on `tensor_parallel_size` devices."""
    from diffulex.engine.engine import Engine
    from diffulex.engine.run.start import start_runner
    from diffulex.engine.run.weights_fit import check_weights_fit

    if config.options.tensor_parallel_size == 1:
        return Engine(config, tokenizer, start_runner(config))

    from diffulex.parallel.devices import check_devices
    from diffulex.parallel.tensor.leader import LeadingRunner

    check_devices(config)
    check_weights_fit(config)
    runner = LeadingRunner(config)
    try:
        return Engine(config, tokenizer, runner)
    except BaseException:
        runner.close()
        raise


def largest_sizes(config: "Config", tensor: int, data: int) -> tuple[int, int]:
    """These two sizes, lowered to what the model and this machine allow. A CPU counts as one device."""
    from diffulex.parallel.devices import gpus

    devices = max(1, len(gpus(config)))
    tensor = max(size for size in config.model.architecture.tensor_parallel_sizes() if size <= min(tensor, devices))
    return tensor, min(data, devices // tensor)
