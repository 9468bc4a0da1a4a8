"""`python -m diffulex_bench.lm_eval_model`: lm-eval's own command line, which then knows `--model diffulex`."""

from lm_eval.__main__ import cli_evaluate

from diffulex.console.mishaps import run_command


def main() -> int:
    cli_evaluate()
    return 0


if __name__ == "__main__":
    raise SystemExit(run_command(main))
