"""The same as `dt-cnt benchmark`, whose code is in dt_cnt/cli/benchmark.py."""

import sys

from dt_cnt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["benchmark", *sys.argv[1:]]))
