"""The decoding order of one sample of a run, as a page."""

from pathlib import Path

from diffulex import trace
from diffulex.contract.errors import UsageError

from .. import store


def explain(folder: Path, index: int) -> Path:
    if not (folder / store.RUN).is_file():
        raise UsageError(f"{folder} is not a run's folder: it has no {store.RUN}.")
    records = {each["index"]: each for each in store.read_lines(folder / store.TRACES, may_be_torn=True)}
    if not records:
        raise UsageError(f"{folder} has no traces in {store.TRACES}. Run a generation task with eval.trace=true.")
    if index not in records:
        raise UsageError(
            f"{folder} has no trace of sample {index}. Its traces run from {min(records)} to {max(records)}."
        )
    trace.write_html(records[index], path := folder / f"sample_{index}.html")
    return path
