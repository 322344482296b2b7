"""The same as `dt-cnt train-vision`. Its code is in dt_cnt/cli/train_vision.py."""

import sys

from dt_cnt.cli import train_vision
from dt_cnt.cli.main import run_script

if __name__ == "__main__":
    sys.exit(run_script(train_vision))
