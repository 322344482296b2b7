"""The same as `dt-cnt train-gym`."""

import sys

from dt_cnt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train-gym", *sys.argv[1:]]))
