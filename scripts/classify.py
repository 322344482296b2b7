"""The same as `dt-cnt classify`."""

import sys

from dt_cnt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["classify", *sys.argv[1:]]))
