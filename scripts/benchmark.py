"""The same as `dt-cnt benchmark`."""

import sys

from dt_cnt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["benchmark", *sys.argv[1:]]))
