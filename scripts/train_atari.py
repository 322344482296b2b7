"""The same as `dt-cnt train-atari`."""

import sys

from dt_cnt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train-atari", *sys.argv[1:]]))
