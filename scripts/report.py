"""The same as `dt-cnt report`. Its code is in dt_cnt/cli/report.py."""

import sys

from dt_cnt.cli import report
from dt_cnt.cli.main import run_script

if __name__ == "__main__":
    sys.exit(run_script(report))
