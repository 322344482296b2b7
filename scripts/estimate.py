"""The same as `dt-cnt estimate`. Its code is in dt_cnt/cli/estimate.py."""

import sys

from dt_cnt.cli import estimate
from dt_cnt.cli.main import run_script

if __name__ == "__main__":
    sys.exit(run_script(estimate))
