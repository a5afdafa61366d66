"""Signals from short walks around a user. The work for one user is capped, whatever the graphs' size."""

import numpy as np

from hclbr_common.compiling import kernel
from hclbr_dist.ops.csr import CSR, contains
from hclbr_dist.ops.topk import NOTHING, Ranked, offer, unranked
from hclbr_dist.ranking.audience import Audience
from hclbr_dist.ranking.history import BOUGHT_ONCE, MEANINGS, MONTHS
from hclbr_dist.store.snapshot import Links

# Three walks each fill a run of these columns: through other users, the user's items, and their bundles' items.
SIGNALS = (
    *("bundle_neighbours", "random_walk", "item_knn", "recent_neighbours", "item_neighbours"),
    *("item_overlap", "item_share", "items_in_weeks", "items_in_months", "repeated_items", "viewed_items"),
    *("similar_contents", "contents_share", "recent_contents", "popular_contents", "common_contents"),
)
BUNDLE_VOTES, WALK, KNN, RECENT_VOTES, ITEM_VOTES, OVERLAP, CONTENTS = 0, 1, 2, 3, 4, 5, 11
# The most list entries that one hop reads, and the most rows that it starts from.
HOP_BUDGET, MOST_ROWS = 6000, 400
NEIGHBOURS = 200
FROM_EACH_SIGNAL = 30
# Where candidates come from: a walk, its column, and whether only bundles with no buyer count. No other finds those.
SOURCES = ((0, BUNDLE_VOTES, 0), (0, WALK, 0), (0, ITEM_VOTES, 0), (1, 0, 0), (2, 0, 0), (1, 0, 1), (2, 0, 1))
SLOTS = 1 << 16
Array = np.ndarray
# An open-addressed hash table: its slots, each entry's key and slot, and each entry's sums.
Table = tuple[Array, Array, Array]


@kernel
def _new_table(room: int, width: int) -> Table:
    return np.zeros(SLOTS, np.uint16), np.empty((room, 2), np.int32), np.empty((room, width), np.float32)


@kernel(inline="always")
def _first_slot(key: int) -> int:
    return int(np.int64(key) * 0x9E3779B1 >> 12) & (SLOTS - 1)


@kernel(inline="always")
def _slot(places: Array, keys: Array, count: int, key: int) -> tuple[int, int]:
    """Find or add a key in an open-addressed table. Returns its position in `keys`, and the new count."""
    slot = _first_slot(key)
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
def _find(table: Table, count: int, key: int) -> int:
    """A key's position, or -1."""
    (places, keys, _), slot = table, _first_slot(key)
    while True:
        place = np.int64(places[np.uint64(slot)])
        if place >= count or keys[place, 1] != slot:
            return -1
        if keys[place, 0] == key:
            return int(place)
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


@kernel(inline="always")
def _push(top: Array, size: int, values: Array, at: int) -> int:
    """Put a position into a min-heap of the largest values: sift up while it fills, and down once it is full."""
    node, value = size if size < len(top) else 0, values[at]
    if size < len(top):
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
    return size


@kernel
def _largest(values: Array, most: int) -> Array:
    """The positions of the largest positive values, in no order."""
    top, size, floor = np.empty(most, np.int32), 0, np.float32(0)
    for at in range(len(values)):
        if values[at] > floor:
            size = _push(top, size, values, at)
            floor = values[top[0]] if size == most else floor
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
    own: Array, recency: Array, number: int, popularity: Array, users_of: CSR, histories: CSR, bought: CSR, table: Table
) -> tuple[Array, Array]:
    """The users most like this one, each with the weights of their votes: one for each of the first four signals."""
    (_, keys, sums), weights = table, np.empty((len(own), 4), np.float32)
    for at in range(len(own)):
        users = max(popularity[own[at]], 1)
        weights[at, BUNDLE_VOTES], weights[at, WALK] = 1 / np.log2(2 + users), 1 / users
        # Only a sample of a popular product's users is listed.
        weights[at, KNN] = np.sqrt(users) / max(_degree(users_of, own[at]), 1)
        weights[at, RECENT_VOTES] = recency[at] / users
    count = _hop(own, weights, users_of, table, 0, 0)
    likeness = np.zeros(count, np.float32)
    for at in range(count):
        user = keys[at, 0]
        if user != number and bought.ends[user] > bought.starts[user]:
            likeness[at] = sums[at, 0] / np.sqrt(np.float32((_degree(histories, user)) * len(own)))
    best = _largest(likeness, NEIGHBOURS)
    users, votes = np.empty(len(best), np.int32), np.empty((len(best), 4), np.float32)
    for at, place in enumerate(best):
        user = users[at] = keys[place, 0]
        size = _degree(bought, user)
        votes[at, BUNDLE_VOTES], votes[at, KNN] = likeness[place] ** 2 / np.sqrt(size), sums[place, KNN]
        votes[at, WALK], votes[at, RECENT_VOTES] = sums[place, WALK] / size / len(own), sums[place, RECENT_VOTES] / size
    return users, votes


@kernel
def _by_buyers(
    own: Array, recency: Array, number: int, popularity: Array, buyers: CSR, bought: CSR, near: Table, voted: Table
) -> int:
    """From some bundles, through the users who have them too, to those users' bundles."""
    users, votes = _neighbours(own, recency, number, popularity, buyers, bought, bought, near)
    count, (_, keys, sums) = _hop(users, votes, bought, voted, 0, BUNDLE_VOTES), voted
    for at in range(count):
        sums[at, KNN] /= np.sqrt(max(popularity[keys[at, 0]], 1))
    return count


@kernel
def _weigh_by_rarity(items: Array, weights: Array, item_bundles: CSR, bundles: int) -> None:
    """Turn the first column into TF-IDF weights of unit length, times the IDF of the bundle's side of the cosine."""
    length = 1e-12
    for at in range(len(items)):
        rarity = np.log((1 + bundles) / (1 + _degree(item_bundles, items[at]))) + 1
        length += (weights[at, 0] * rarity) ** 2
        weights[at, 0] *= rarity * rarity
    for at in range(len(items)):
        weights[at, 0] /= np.sqrt(length)


@kernel
def _by_items(items: Array, weights: Array, bundle_items: CSR, item_bundles: CSR, table: Table) -> int:
    """From items to bundles: a cosine in the first column, and in the others a mean over the bundle's items."""
    _, keys, sums = table
    _weigh_by_rarity(items, weights, item_bundles, len(bundle_items.starts))
    count = _hop(items, weights, item_bundles, table, 0, 0)
    for at in range(count):
        share = np.float32(1) / np.float32(max(_degree(bundle_items, keys[at, 0]), 1))
        sums[at, 0] *= np.sqrt(share)
        for column in range(1, sums.shape[1]):
            sums[at, column] *= share
    return count


@kernel
def _contents_of(
    bundles: Array, recency: Array, bundle_items: CSR, item_bundles: CSR, popularity: Array, table: Table
) -> tuple[Array, Array]:
    """The items that stand out in some bundles, each with its weight in the signals from CONTENTS on."""
    (_, keys, sums), shares = table, np.empty((len(bundles), 2), np.float32)
    for at in range(len(bundles)):
        shares[at, 0], shares[at, 1] = 1 / np.sqrt(max(_degree(bundle_items, bundles[at]), 1)), recency[at]
    count = _hop(bundles, shares, bundle_items, table, 0, 0)
    strongest = _largest(sums[:count, 0].copy(), MOST_ROWS)
    items, weights = np.empty(len(strongest), np.int32), np.ones((len(strongest), len(SIGNALS) - CONTENTS), np.float32)
    for at, place in enumerate(strongest):
        items[at], weights[at, 0], weights[at, 2] = keys[place, 0], sums[place, 0], min(sums[place, 1], 1)
        weights[at, 3], weights[at, 4] = np.log1p(popularity[items[at]]), np.log1p(_degree(item_bundles, items[at]))
    return items, weights


@kernel
def _note_peaks(table: Table, count: int, own: Array, peaks: Array) -> None:
    """Each column's best among the bundles that the user lacks, whatever is on offer."""
    _, keys, sums = table
    for at in range(count):
        is_higher = False
        for column in range(len(peaks)):
            is_higher |= sums[at, column] > peaks[column]
        if is_higher and not contains(own, 0, len(own), keys[at, 0]):
            for column in range(len(peaks)):
                peaks[column] = max(peaks[column], sums[at, column])


@kernel
def _add_best(
    table: Table, count: int, column: int, limits: tuple[Array, Array, Array], chosen: Table, filled: int
) -> int:
    """Add a column's best bundles to the `chosen`: allowed ones, not hidden, and with no buyers if those are given."""
    (_, keys, sums), (allowed, hidden, buyers) = table, limits
    top, size, floor, values = np.empty(FROM_EACH_SIGNAL, np.int32), 0, np.float32(0), sums[:, column]
    for at in range(count):
        if values[at] > floor:
            bundle = keys[at, 0]
            if (len(buyers) and buyers[bundle]) or not allowed[bundle] or _find(chosen, filled, bundle) >= 0:
                continue
            if not contains(hidden, 0, len(hidden), bundle):
                size = _push(top, size, values, at)
                floor = values[top[0]] if size == len(top) else floor
    for at in top[:size]:
        filled = _slot(chosen[0], chosen[1], filled, keys[at, 0])[1]
    return filled


@kernel
def _copy_signals(table: Table, count: int, bundles: Array, signals: Array) -> None:
    for at in range(len(bundles)):
        place = _find(table, count, bundles[at])
        if place >= 0:
            for column in range(signals.shape[1]):
                signals[at, column] = table[2][place, column]


@kernel
def _walk(
    numbers: Array,
    own: tuple[CSR, CSR, CSR, CSR, CSR],
    links: Links,
    popularity: tuple[Array, Array],
    allowed: Array,
    meanings: Array,
    found: tuple[Array, Array, Array],
) -> None:
    own_bundles, own_items, hidden, bundle_marks, item_marks = own
    user_bundles, bundle_users, user_items, item_users, bundle_items, item_bundles = links
    (bundle_popularity, item_popularity), (candidates, signals, peaks) = popularity, found
    near, chosen = _new_table(HOP_BUDGET, 4), _new_table(candidates.shape[1], 0)
    voted, by_items = _new_table(2 * HOP_BUDGET, OVERLAP), _new_table(HOP_BUDGET, CONTENTS - OVERLAP)
    by_contents = _new_table(HOP_BUDGET, len(SIGNALS) - CONTENTS)
    for user in range(len(numbers)):
        bundles, items = _spaced(own_bundles, user), _spaced(own_items, user)
        recency, history = meanings[_spaced(bundle_marks, user), MONTHS], meanings[_spaced(item_marks, user)]
        number, no_recency = numbers[user], np.zeros(len(items), np.float32)
        count = _by_buyers(bundles, recency, number, bundle_popularity, bundle_users, user_bundles, near, voted)
        users, votes = _neighbours(
            items, no_recency, number, item_popularity, item_users, user_items, user_bundles, near
        )
        count = _hop(users, votes[:, :1].copy(), user_bundles, voted, count, ITEM_VOTES)

        weights = np.ones((len(items), CONTENTS - OVERLAP), np.float32)
        for at in range(len(items)):
            for column in range(history.shape[1]):
                weights[at, 2 + column] = history[at, column]
        contents, amounts = _contents_of(bundles, recency, bundle_items, item_bundles, item_popularity, near)
        walks = (
            (voted, count, BUNDLE_VOTES),
            (by_items, _by_items(items, weights, bundle_items, item_bundles, by_items), OVERLAP),
            (by_contents, _by_items(contents, amounts, bundle_items, item_bundles, by_contents), CONTENTS),
        )

        filled, barred = 0, hidden.values[hidden.starts[user] : hidden.ends[user]]
        for seed in candidates[user]:
            if seed != NOTHING and allowed[seed] and not contains(barred, 0, len(barred), seed):
                filled = _slot(chosen[0], chosen[1], filled, seed)[1]
        for nth, column, is_cold in SOURCES:
            limits = allowed, barred, bundle_popularity[: is_cold * len(allowed)]
            filled = _add_best(walks[nth][0], walks[nth][1], column, limits, chosen, filled)
        for at in range(candidates.shape[1]):
            candidates[user, at] = chosen[1][at, 0] if at < filled else NOTHING
        known = own_bundles.values[own_bundles.starts[user] : own_bundles.ends[user]]
        for table, count, first in walks:
            last = first + table[2].shape[1]
            _note_peaks(table, count, known, peaks[user, first:last])
            _copy_signals(table, count, candidates[user, :filled], signals[user, :, first:last])


def walk(
    audience: Audience, links: Links, popularity: dict[str, Array], allowed: Array, seeds: Array
) -> tuple[Array, Array, Array]:
    """Candidates for each user: the seeds, and each source's best. Also their signals, and each one's peak."""
    candidates = np.full((len(audience), seeds.shape[1] + len(SOURCES) * FROM_EACH_SIGNAL), NOTHING, np.int32)
    candidates[:, : seeds.shape[1]] = seeds
    signals = np.zeros((*candidates.shape, len(SIGNALS)), np.float32)
    peaks = np.zeros((len(audience), len(SIGNALS)), np.float32)
    bundle_marks, item_marks = (
        audience.marks.get(kind) or CSR.from_lengths(own.lengths, np.full(own.lengths.sum(), BOUGHT_ONCE))
        for kind, own in (("bundle", audience.bundles), ("item", audience.items))
    )
    own = audience.bundles, audience.items, audience.hidden, bundle_marks, item_marks
    users = popularity["bundle"], popularity["item"]
    _walk(audience.numbers, own, links, users, allowed, MEANINGS, (candidates, signals, peaks))
    return candidates, signals, peaks


@kernel
def _nearest(
    own: CSR, numbers: Array, popularity: Array, buyers: CSR, bought: CSR, hidden: CSR, allowed: Array, ranked: Ranked
) -> None:
    near, voted = _new_table(HOP_BUDGET, 4), _new_table(HOP_BUDGET, OVERLAP)
    (_, keys, sums), (best, scores) = voted, ranked
    for user in range(len(numbers)):
        bundles = _spaced(own, user)
        no_recency = np.zeros(len(bundles), np.float32)
        for at in range(_by_buyers(bundles, no_recency, numbers[user], popularity, buyers, bought, near, voted)):
            bundle, score = keys[at, 0], sums[at, KNN]
            is_better = score >= scores[user, -1] and allowed[bundle]
            if is_better and not contains(hidden.values, hidden.starts[user], hidden.ends[user], bundle):
                offer(best[user], scores[user], bundle, score)


def nearest_bundles(audience: Audience, links: Links, popularity: Array, allowed: Array, k: int) -> Ranked:
    """The best by the item_knn signal alone."""
    ranked, graph = unranked(len(audience), k), (links.bundle_user, links.user_bundle)
    _nearest(audience.bundles, audience.numbers, popularity, *graph, audience.hidden, allowed, ranked)
    return ranked
