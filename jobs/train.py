#!/usr/bin/env python3
"""`hclbr train` as a Ray job. With no DATASET and RUN, it trains the demo."""

import re
import sys

from hclbr_dist.cli import main

if __name__ == "__main__":
    only_settings = all(re.match(r"\w+=", argument) for argument in sys.argv[1:])
    sys.exit(main(["demo" if only_settings else "train", *sys.argv[1:]], as_job=True))
