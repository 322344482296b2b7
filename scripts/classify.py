"""The same as `dt-cnt classify`, whose code is in dt_cnt/cli/classify.py."""

import sys

from dt_cnt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["classify", *sys.argv[1:]]))
