"""The same as `dt-cnt train-atari`. Its code is in dt_cnt/cli/train_atari.py."""

import sys

from dt_cnt.cli import train_atari
from dt_cnt.cli.main import run_script

if __name__ == "__main__":
    sys.exit(run_script(train_atari))
