"""The same as `dt-cnt export-policy`. Its code is in dt_cnt/cli/export_policy.py."""

import sys

from dt_cnt.cli import export_policy
from dt_cnt.cli.main import run_script

if __name__ == "__main__":
    sys.exit(run_script(export_policy))
