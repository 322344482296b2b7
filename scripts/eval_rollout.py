"""The same as `dt-cnt eval-rollout`. Its code is in dt_cnt/cli/eval_rollout.py."""

import sys

from dt_cnt.cli import eval_rollout
from dt_cnt.cli.main import run_script

if __name__ == "__main__":
    sys.exit(run_script(eval_rollout))
