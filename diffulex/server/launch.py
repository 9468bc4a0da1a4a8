"""`python -m diffulex.server` and `python -m diffulex.server.launch`."""

import sys

from diffulex.cli import serve
from diffulex.console.mishaps import run_command


def main() -> int:
    return run_command(lambda: serve.main(sys.argv[1:], as_module=True))


if __name__ == "__main__":
    sys.exit(main())
