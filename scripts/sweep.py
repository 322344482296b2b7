"""The same as `dt-cnt sweep`, whose code is in dt_cnt/cli/sweep.py."""

import sys

from dt_cnt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["sweep", *sys.argv[1:]]))
