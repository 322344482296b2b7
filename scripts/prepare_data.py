"""The same as `dt-cnt prepare-data`."""

import sys

from dt_cnt.cli import prepare_data
from dt_cnt.cli.main import run_script

if __name__ == "__main__":
    sys.exit(run_script(prepare_data))
