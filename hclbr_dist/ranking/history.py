"""When a user last met each of their products, and how often they bought it, in one small integer for each."""

import numpy as np

from hclbr_dist.ops.csr import CSR

# In days: of a product's sales, and of a user's own history.
TREND_HALF_LIVES, HISTORY_HALF_LIVES = (2, 7, 30), (7, 45)
COUNT_BITS, MOST_COUNTED, NO_AGE = 7, 127, 255
MARKS = (NO_AGE + 1) << COUNT_BITS
_STEPS_PER_DOUBLING, _STEPS_PER_DAY = 8, 4


def marks_of(ages: np.ndarray, purchases: np.ndarray) -> np.ndarray:
    """An age is in days, and infinite where it is unknown. A product that was only viewed has no purchase."""
    steps = np.minimum(np.rint(_STEPS_PER_DOUBLING * np.log2(1 + _STEPS_PER_DAY * ages)), NO_AGE)
    return steps.astype(np.int16) << COUNT_BITS | np.minimum(purchases, MOST_COUNTED).astype(np.int16)


def _meanings() -> np.ndarray:
    steps, purchases = np.divmod(np.arange(MARKS), 1 << COUNT_BITS)
    ages = (2 ** (steps / _STEPS_PER_DOUBLING) - 1) / _STEPS_PER_DAY
    recency = [0.5 ** (ages / half_life) for half_life in HISTORY_HALF_LIVES]
    meanings = np.column_stack([*recency, np.log(np.maximum(purchases, 1)), purchases == 0])
    # Kernels slow down on denormal numbers.
    return np.where(meanings < 1e-9, 0, meanings).astype(np.float32)


# For each mark: its recency at each half-life, the logarithm of its purchases, and whether it was only viewed.
MEANINGS = _meanings()
WEEKS, MONTHS, REPEATS, ONLY_VIEWED = range(4)
BOUGHT_ONCE = np.int16(NO_AGE << COUNT_BITS | 1)


def after_purchases(marks: CSR, products: CSR, bought: CSR, united: CSR) -> CSR:
    """The marks of the `united` lists, in which some products have just been `bought`."""
    keys, new = united.keys(), np.zeros(len(united.values), np.int16)
    new[np.searchsorted(keys, products.keys())] = marks.packed().values
    places = np.searchsorted(keys, bought.keys())
    new[places] = marks_of(np.zeros(len(places)), (new[places] & MOST_COUNTED) + 1)
    return united._replace(values=new)
