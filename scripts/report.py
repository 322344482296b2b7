"""The same as `dt-cnt report`, whose code is in dt_cnt/cli/report.py."""

import sys

from dt_cnt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["report", *sys.argv[1:]]))
