"""The same as `dt-cnt eval-rollout`, whose code is in dt_cnt/cli/eval_rollout.py."""

import sys

from dt_cnt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["eval-rollout", *sys.argv[1:]]))
