"""The same as `dt-cnt eval-rollout`."""

import sys

from dt_cnt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["eval-rollout", *sys.argv[1:]]))
