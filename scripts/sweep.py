"""The same as `dt-cnt sweep`. Its code is in dt_cnt/cli/sweep.py."""

import sys

from dt_cnt.cli import sweep
from dt_cnt.cli.main import run_script

if __name__ == "__main__":
    sys.exit(run_script(sweep))
