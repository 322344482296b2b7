"""The same as `dt-cnt prepare-data`, whose code is in dt_cnt/cli/prepare_data.py."""

import sys

from dt_cnt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["prepare-data", *sys.argv[1:]]))
