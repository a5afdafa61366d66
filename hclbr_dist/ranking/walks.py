"""Signals from short walks around a user. The work for one user is capped, whatever the graphs' size."""

from typing import Any

import numpy as np

from hclbr_common.compiling import kernel
from hclbr_dist.ops.compiling import threaded
from hclbr_dist.ops.csr import CSR, contains
from hclbr_dist.ops.topk import NOTHING
from hclbr_dist.ranking.audience import Audience
from hclbr_dist.store.snapshot import Links

SIGNALS = ("bundle_neighbours", "random_walk", "item_neighbours", "item_overlap", "similar_contents")
BUNDLE_VOTES, WALK, ITEM_VOTES, OVERLAP, CONTENTS = range(len(SIGNALS))
# The most list entries that one hop reads, and the most rows that it starts from.
HOP_BUDGET, MOST_ROWS = 6000, 400
NEIGHBOURS = 200
FROM_EACH_SIGNAL = 30
SLOTS = 1 << 16
Array = np.ndarray
# An open-addressed hash table: its slots, each entry's key and slot, and each entry's sums.
Table = tuple[Array, Array, Array]


@kernel(inline="always")
def _slot(places: Array, keys: Array, count: int, key: int) -> tuple[int, int]:
    """Find or add a key in an open-addressed table. Returns its position in `keys`, and the new count."""
    slot = (np.int64(key) * 0x9E3779B1 >> 12) & (SLOTS - 1)
    while True:
        # A slot is live only if `keys` points back at it, so a table is emptied by setting count to 0.
        place = places[np.uint64(slot)]
        if place >= count or keys[place, 1] != slot:
            places[np.uint64(slot)], keys[count, 0], keys[count, 1] = count, key, slot
            return count, count + 1
        if keys[place, 0] == key:
            return place, count
        slot = (slot + 1) & (SLOTS - 1)


@kernel
def _hop(rows: Array, weights: Array, lists: CSR, table: Table, count: int, first: int) -> int:
    """Add each row's weights to everything in its list, in the columns of `sums` from `first` on."""
    (places, keys, sums), budget, width = table, HOP_BUDGET, weights.shape[1]
    for at in range(len(rows)):
        end = lists.ends[rows[at]]
        # A long list gets a few times its fair share of what is left: its end, where added bundles are.
        length = end - lists.starts[rows[at]]
        read = min(length, budget, max(1, 3 * budget // (len(rows) - at)))
        budget -= read
        for edge in range(end - read, end):
            place, grown = _slot(places, keys, count, lists.values[np.uint64(edge)])
            if grown > count:
                for column in range(sums.shape[1]):
                    sums[place, column] = 0
            count = grown
            for column in range(width):
                sums[place, first + column] += weights[at, column]
    return count


@kernel
def _largest(values: Array, most: int) -> Array:
    """The positions of the largest positive values, in no order."""
    top, size = np.empty(most, np.int32), 0
    for at in range(len(values)):
        value = values[at]
        if value <= 0 or (size == most and value <= values[top[0]]):
            continue
        # A min-heap: sift up while it fills, and down once it is full.
        node = size if size < most else 0
        if size < most:
            size += 1
            while node and values[top[(node - 1) // 2]] > value:
                top[node], node = top[(node - 1) // 2], (node - 1) // 2
        else:
            while 2 * node + 1 < size:
                child = 2 * node + 1
                if child + 1 < size and values[top[child + 1]] < values[top[child]]:
                    child += 1
                if values[top[child]] >= value:
                    break
                top[node], node = top[child], child
        top[node] = at
    return top[:size]


@kernel(inline="always")
def _degree(lists: CSR, row: int) -> int:
    return lists.ends[row] - lists.starts[row]


@kernel
def _spaced(lists: CSR, row: int) -> Array:
    own = lists.values[lists.starts[row] : lists.ends[row]]
    return own[:: -(-max(len(own), 1) // MOST_ROWS)].copy()


@kernel
def _neighbours(
    own: Array, number: int, popularity: Array, users_of: CSR, histories: CSR, user_bundles: CSR, table: Table
) -> tuple[Array, Array]:
    """The users most like this one, each with the weight of their vote and of a random walk through them."""
    (_, keys, sums), weights = table, np.empty((len(own), 2), np.float32)
    for at in range(len(own)):
        users = max(popularity[own[at]], 1)
        weights[at, 0], weights[at, 1] = 1 / np.log2(2 + users), 1 / users
    count = _hop(own, weights, users_of, table, 0, 0)
    likeness = np.zeros(count, np.float32)
    for at in range(count):
        user = keys[at, 0]
        if user != number and user_bundles.ends[user] > user_bundles.starts[user]:
            likeness[at] = sums[at, 0] / np.sqrt(np.float32((_degree(histories, user)) * len(own)))
    best = _largest(likeness, NEIGHBOURS)
    users, votes = np.empty(len(best), np.int32), np.empty((len(best), 2), np.float32)
    for at in range(len(best)):
        user = users[at] = keys[best[at], 0]
        size = _degree(user_bundles, user)
        votes[at, 0], votes[at, 1] = likeness[best[at]] ** 2 / np.sqrt(size), sums[best[at], 1] / size / len(own)
    return users, votes


@kernel
def _rarity(items: Array, amounts: Array, item_bundles: CSR, bundles: int) -> Array:
    """TF-IDF weights of unit length, times the IDF that the bundle's side of the cosine has."""
    weights, length = np.empty((len(items), 1), np.float32), 1e-12
    for at in range(len(items)):
        rarity = np.log((1 + bundles) / (1 + item_bundles.ends[items[at]] - item_bundles.starts[items[at]])) + 1
        weights[at, 0] = amounts[at] * rarity * rarity
        length += (amounts[at] * rarity) ** 2
    for at in range(len(items)):
        weights[at, 0] /= np.sqrt(length)
    return weights


@threaded
def _walk(*arguments: Any) -> None:
    # Numba's parallel loops take no nested tuple, so each CSR comes as its three arrays.
    lists = arguments[:27]
    numbers, bundle_popularity, item_popularity, allowed, candidates, signals, peaks, thread, threads = arguments[27:]
    own_bundles, own_items, hidden = CSR(*lists[0:3]), CSR(*lists[3:6]), CSR(*lists[6:9])
    user_bundles, bundle_users, user_items = CSR(*lists[9:12]), CSR(*lists[12:15]), CSR(*lists[15:18])
    item_users, bundle_items, item_bundles = CSR(*lists[18:21]), CSR(*lists[21:24]), CSR(*lists[24:27])
    room = 4 * HOP_BUDGET + candidates.shape[1]
    places, keys = np.zeros(SLOTS, np.uint16), np.empty((room, 2), np.int32)
    sums = np.empty((room, len(SIGNALS)), np.float32)
    table = places, keys, sums
    taken, open_values = np.empty(room, np.bool_), np.empty(room, np.float32)
    for user in range(thread, len(numbers), threads):
        bundles, items = _spaced(own_bundles, user), _spaced(own_items, user)
        by_bundles = _neighbours(
            bundles, numbers[user], bundle_popularity, bundle_users, user_bundles, user_bundles, table
        )
        by_items = _neighbours(items, numbers[user], item_popularity, item_users, user_items, user_bundles, table)

        shares = np.empty((len(bundles), 1), np.float32)
        for at in range(len(bundles)):
            shares[at, 0] = 1 / np.sqrt(max(_degree(bundle_items, bundles[at]), 1))
        count = _hop(bundles, shares, bundle_items, table, 0, 0)
        strongest = _largest(sums[:count, 0].copy(), MOST_ROWS)
        contents, amounts = np.empty(len(strongest), np.int32), np.empty(len(strongest), np.float32)
        for at in range(len(strongest)):
            contents[at], amounts[at] = keys[strongest[at], 0], sums[strongest[at], 0]

        count = _hop(by_bundles[0], by_bundles[1], user_bundles, table, 0, BUNDLE_VOTES)
        count = _hop(by_items[0], by_items[1][:, :1].copy(), user_bundles, table, count, ITEM_VOTES)
        owned = _rarity(items, np.ones(len(items), np.float32), item_bundles, len(allowed))
        count = _hop(items, owned, item_bundles, table, count, OVERLAP)
        count = _hop(
            contents, _rarity(contents, amounts, item_bundles, len(allowed)), item_bundles, table, count, CONTENTS
        )

        for at in range(count):
            bundle = keys[at, 0]
            size = np.float32(1 / np.sqrt(max(_degree(bundle_items, bundle), 1)))
            sums[at, OVERLAP] *= size
            sums[at, CONTENTS] *= size
            known = contains(own_bundles.values, own_bundles.starts[user], own_bundles.ends[user], bundle)
            taken[at] = not allowed[bundle] or contains(hidden.values, hidden.starts[user], hidden.ends[user], bundle)
            for signal in range(len(SIGNALS) if not known else 0):
                peaks[user, signal] = max(peaks[user, signal], sums[at, signal])

        filled = 0
        for seed in candidates[user]:
            if seed != NOTHING:
                place, grown = _slot(places, keys, count, seed)
                if grown > count:
                    for signal in range(len(SIGNALS)):
                        sums[place, signal] = 0
                    taken[place], count = False, grown
                filled = _add_candidate(place, filled, keys, sums, taken, candidates[user], signals[user])
        # The last two rounds look only at bundles that nobody has yet, which no other signal can find.
        for turn in range(len(SIGNALS) + 2):
            signal = turn if turn < len(SIGNALS) else turn - 2
            for at in range(count):
                skipped = taken[at] or (turn >= len(SIGNALS) and bundle_popularity[keys[at, 0]] > 0)
                open_values[at] = 0 if skipped else sums[at, signal]
            for place in _largest(open_values[:count], FROM_EACH_SIGNAL):
                filled = _add_candidate(place, filled, keys, sums, taken, candidates[user], signals[user])
        for at in range(filled, candidates.shape[1]):
            candidates[user, at] = NOTHING


@kernel
def _add_candidate(
    place: int, filled: int, keys: Array, sums: Array, taken: Array, candidates: Array, signals: Array
) -> int:
    if taken[place]:
        return filled
    taken[place], candidates[filled] = True, keys[place, 0]
    for signal in range(len(SIGNALS)):
        signals[filled, signal] = sums[place, signal]
    return filled + 1


def walk(
    audience: Audience, links: Links, popularity: dict[str, Array], allowed: Array, seeds: Array
) -> tuple[Array, Array, Array]:
    """Candidates for each user: the seeds, and each signal's best. Also their signals, and each one's peak."""
    candidates = np.full((len(audience), seeds.shape[1] + (len(SIGNALS) + 2) * FROM_EACH_SIGNAL), NOTHING, np.int32)
    candidates[:, : seeds.shape[1]] = seeds
    signals = np.zeros((*candidates.shape, len(SIGNALS)), np.float32)
    peaks = np.zeros((len(audience), len(SIGNALS)), np.float32)
    lists = tuple(array for lists in (audience.bundles, audience.items, audience.hidden, *links) for array in lists)
    given = *lists, audience.numbers, popularity["bundle"], popularity["item"], allowed
    _walk(*given, candidates, signals, peaks, most_threads=len(audience))
    return candidates, signals, peaks
