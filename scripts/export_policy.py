"""The same as `dt-cnt export-policy`."""

import sys

from dt_cnt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["export-policy", *sys.argv[1:]]))
