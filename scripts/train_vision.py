"""The same as `dt-cnt train-vision`."""

import sys

from dt_cnt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train-vision", *sys.argv[1:]]))
