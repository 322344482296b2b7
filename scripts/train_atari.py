"""The same as `dt-cnt train-atari`, whose code is in dt_cnt/cli/train_atari.py."""

import sys

from dt_cnt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train-atari", *sys.argv[1:]]))
