"""The same as `dt-cnt train-vision`, whose code is in dt_cnt/cli/train_vision.py."""

import sys

from dt_cnt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train-vision", *sys.argv[1:]]))
