"""The same as `dt-cnt classify`. Its code is in dt_cnt/cli/classify.py."""

import sys

from dt_cnt.cli import classify
from dt_cnt.cli.main import run_script

if __name__ == "__main__":
    sys.exit(run_script(classify))
