"""The same as `dt-cnt benchmark`. Its code is in dt_cnt/cli/benchmark.py."""

import sys

from dt_cnt.cli import benchmark
from dt_cnt.cli.main import run_script

if __name__ == "__main__":
    sys.exit(run_script(benchmark))
