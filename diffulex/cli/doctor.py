"""`diffulex doctor`"""

import argparse

from diffulex.console.terminal import printable
from diffulex.contract.errors import UsageError


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="diffulex doctor",
        description="Check that this machine runs the engine rightly, and print a report. It downloads nothing.",
        allow_abbrev=False,
    )
    parser.add_argument("--device", help="cpu, cuda, cuda:N or mps. By default cuda if there is one.")
    parser.add_argument("--only", default="", metavar="TEXT", help="Run only the checks whose names hold this text.")
    args = parser.parse_args(argv)

    from diffulex.devices import choose_device
    from diffulex.doctor import describe_machine, examine
    from diffulex.doctor.checks import checks

    chosen = {name: check for name, check in checks().items() if args.only.lower() in name}
    if not chosen:
        raise UsageError(f"No check has {args.only!r} in its name. They are: {'; '.join(checks())}.")
    print(*map(printable, describe_machine()), sep="\n", flush=True)
    failures = 0
    for finding in examine(chosen, choose_device(args.device, local=True)):
        print(printable(finding), flush=True)
        failures += finding.verdict == "FAILED"
    print(f"{failures} of {len(chosen)} checks failed." if failures else "No check failed.")
    return int(failures > 0)
