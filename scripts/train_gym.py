"""The same as `dt-cnt train-gym`, whose code is in dt_cnt/cli/train_gym.py."""

import sys

from dt_cnt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train-gym", *sys.argv[1:]]))
