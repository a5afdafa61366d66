#!/usr/bin/env python3
"""`hclbr sweep` as a Ray job. It takes the same arguments."""

import sys

from hclbr_dist.cli import main

if __name__ == "__main__":
    sys.exit(main(["sweep", *sys.argv[1:]], as_job=True))
