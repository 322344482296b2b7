"""The same as `dt-cnt import-policy`. Its code is in dt_cnt/cli/import_policy.py."""

import sys

from dt_cnt.cli import import_policy
from dt_cnt.cli.main import run_script

if __name__ == "__main__":
    sys.exit(run_script(import_policy))
