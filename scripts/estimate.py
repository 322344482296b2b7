"""The same as `dt-cnt estimate`, whose code is in dt_cnt/cli/estimate.py."""

import sys

from dt_cnt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["estimate", *sys.argv[1:]]))
