"""How well a bundle's words and categories match those of a user's own bundles and items."""

from typing import NamedTuple

import numpy as np

from hclbr_common.compiling import kernel
from hclbr_dist.models.vocabulary import MOST_TOKENS
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ranking.audience import as_csr, as_sparse, through

WORDS_PER_BUNDLE, MOST_READ, BUNDLES_AT_ONCE = 16, 400, 1 << 16


class Words(NamedTuple):
    """Tokens of the content encoder's vocabulary."""

    bundle: CSR
    item: CSR
    # Each token's squared inverse document frequency.
    weights: np.ndarray


def weights_of(*products: CSR) -> np.ndarray:
    holders = sum(np.bincount(own.values, minlength=MOST_TOKENS) for own in products)
    return np.square(np.log((1 + sum(len(own.starts) for own in products)) / (1 + holders)), dtype=np.float32)


def bundle_words(own: CSR, contents: CSR, item_words: CSR, weights: np.ndarray) -> CSR:
    """The most telling tokens of each bundle and its items."""
    parts = [CSR.empty(0)]
    for first in range(0, len(own.starts), BUNDLES_AT_ONCE):
        some = slice(first, first + BUNDLES_AT_ONCE)
        shares = np.repeat(1 / np.maximum(sizes := contents.take(some).lengths, 1), sizes)
        counts = through(contents.take(some), item_words, MOST_TOKENS, shares) + as_sparse(own.take(some), MOST_TOKENS)
        lists = as_csr(counts)
        order = np.lexsort((lists.values, -counts.data * np.sqrt(weights[lists.values]), lists.pairs()[0]))
        parts.append(CSR(lists.starts, np.minimum(lists.ends, lists.starts + WORDS_PER_BUNDLE), lists.values[order]))
    return CSR.joined(parts)


@kernel
def matches(history: CSR, their_words: CSR, candidates: CSR, words: CSR, weights: np.ndarray) -> np.ndarray:
    """For each candidate, the cosine of its tokens with those of the products in its user's history."""
    cosines, counts = np.zeros(len(candidates.values), np.float32), np.zeros(MOST_TOKENS, np.float32)
    met = np.empty(MOST_TOKENS, np.int32)
    for user in range(len(history.starts)):
        found, length = 0, np.float32(0)
        step = (history.ends[user] - history.starts[user]) // MOST_READ + 1
        for product in history.values[history.starts[user] : history.ends[user] : step]:
            for token in their_words.values[their_words.starts[product] : their_words.ends[product]]:
                if not counts[token]:
                    met[found], found = token, found + 1
                counts[token] += 1
        for token in met[:found]:
            length += counts[token] * weights[token]
            counts[token] = np.sqrt(counts[token])
        for at in range(candidates.starts[user], candidates.ends[user] if length else 0):
            bundle, shared, own = candidates.values[at], np.float32(0), np.float32(1e-9)
            for place in range(words.starts[bundle], words.ends[bundle]):
                token = np.uint64(words.values[np.uint64(place)])
                shared, own = shared + counts[token] * weights[token], own + weights[token]
            cosines[at] = shared / np.sqrt(own * length)
        for token in met[:found]:
            counts[token] = 0
    return cosines
