"""The same as `dt-cnt export-policy`, whose code is in dt_cnt/cli/export_policy.py."""

import sys

from dt_cnt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["export-policy", *sys.argv[1:]]))
