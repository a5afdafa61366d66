"""`prepare` beside pandas, and at ten times the size."""

import shutil
import sys

from benchmarks.bench import Bench, Figures, hclbr, measure


def prepare(bench: Bench) -> Figures:
    """30 million rows with string IDs beside pandas, and then 300 million."""
    ours = hclbr("prepare", bench.source("30M"), bench.fresh("dataset"))
    pandas = measure(sys.executable, "-m", "benchmarks.pandas_prepare", bench.source("30M"), bench.fresh("pandas"))
    yield {"rows": "30M", "ours": ours.figures(), "pandas": pandas.figures(), "ratio": pandas.seconds / ours.seconds}
    large = hclbr("prepare", bench.source("300M"), bench.fresh("dataset"))
    yield {"rows": "300M", "ours": large.figures(), "time_per_row_against_30M": large.seconds / 10 / ours.seconds}
    shutil.rmtree(bench.source("300M"))


BENCHMARKS = (prepare,)
