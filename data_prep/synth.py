"""A synthetic catalogue of any size, with planted tastes.

Everything about a node is a hash of its index, so nothing is held for all nodes at once.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from data_prep.options import SynthOptions
from hclbr_common.errors import InputError
from hclbr_common.hashing import uniform
from hclbr_common.progress import tracked
from hclbr_common.storage import Location, PathLike
from hclbr_common.tasks import core_count, in_threads

ROWS_PER_FILE = 2_000_000
# Each holds a file's rows several times over.
MOST_THREADS = 12
MOST_TASTES = 32
YEAR_START, YEAR_SECONDS = 1_704_067_200, 365 * 86_400
LAUNCHED_SHARE = 0.2
# The share of picks that ignore the user's tastes.
STRAY_SHARE = 0.1
_MARK = {b"made_by": b"hclbr synth"}


def synth(source: PathLike, options: SynthOptions | None = None) -> Location:
    """Write a catalogue that `prepare` reads. Only an earlier synthetic catalogue is replaced."""
    folder, catalogue = Location.of(source), _Catalogue(options or SynthOptions())
    files = list(catalogue.plan())
    if folder.is_file() or not all(map(_is_synthetic, folder.files())):
        raise InputError(f"{folder} holds other files. Choose a new folder.")
    for entry in folder.children():
        entry.remove()

    def write(name: str, make: Callable[[], pa.Table]) -> None:
        with (folder / name).replace() as stream:
            pq.write_table(make().replace_schema_metadata(_MARK), stream, use_dictionary=False)

    written = in_threads([partial(write, *file) for file in files], min(core_count(), MOST_THREADS))
    list(tracked(written, "Writing", len(files)))
    return folder


def _is_synthetic(file: Location) -> bool:
    if file.name.startswith(".part-") and file.name.endswith(".tmp"):
        return True
    try:
        return _MARK.items() <= (pq.read_schema(file.open()).metadata or {}).items()
    except (pa.ArrowException, OSError):
        return False


def _ids(prefix: str, indices: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(indices).cast(pa.string()), "")


def _power_law(draws: np.ndarray, size: np.ndarray | int, exponent: float) -> np.ndarray:
    """Ranks below `size`, rank r coming about (r + 2) ** -exponent as often."""
    power = 1 - exponent
    low, high = 2.0**power, (size + 2.0) ** power
    return np.minimum(((low + draws * (high - low)) ** (1 / power) - 2).astype(np.int64), size - 1)


class _Catalogue:
    """A product's taste is its index modulo the number of tastes; its quotient is its popularity rank."""

    def __init__(self, options: SynthOptions) -> None:
        self.options = options
        self.tastes = max(1, min(MOST_TASTES, min(options.bundles, options.items) // 100))

    def plan(self) -> Iterator[tuple[str, Callable[[], pa.Table]]]:
        size = self.options
        tables = (
            ("user_bundle", size.users, size.bundles, size.user_bundle, 12),
            ("user_item", size.users, size.items, size.user_item, 20),
            ("bundle_item", size.bundles, size.items, size.bundle_item, 8),
            ("users", size.users, 0, size.users, 1),
            ("bundles", size.bundles, 0, size.bundles, 1),
            ("items", size.items, 0, size.items, 1),
        )
        for salt, (table, sources, targets, rows, usual) in enumerate(tables):
            most = sources * (targets // 2 or 1)
            rows = min(usual * sources, most) if rows is None else rows
            if rows > most:
                raise InputError(f"{table} can hold at most {most:,} rows at these sizes. Ask for fewer.")
            parts = min(sources, math.ceil(rows / ROWS_PER_FILE))
            for part in range(parts):
                first, stop = sources * part // parts, sources * (part + 1) // parts
                count = rows * stop // sources - rows * first // sources
                rng = np.random.default_rng([size.seed, salt, part])
                make = partial(getattr(self, f"_{table}"), range(first, stop), count, rng)
                yield f"{table}/part-{part:05d}.parquet", make

    def _trait(self, indices: np.ndarray, trait: int) -> np.ndarray:
        return uniform(indices, self.options.seed * 16 + trait)

    def _taste(self, users: np.ndarray, which: int) -> np.ndarray:
        return _power_law(self._trait(users, which), self.tastes, 0.3)

    def _launch(self, bundles: np.ndarray) -> np.ndarray:
        """When in the year a bundle goes on sale. Most are there from the start."""
        return np.maximum(self._trait(bundles, 2) / LAUNCHED_SHARE - (1 / LAUNCHED_SHARE - 1), 0) * 0.95

    def _pick(self, tastes: np.ndarray, products: int, exponent: float, rng: np.random.Generator) -> np.ndarray:
        stray = rng.random(len(tastes)) < STRAY_SHARE
        tastes = np.where(stray, rng.integers(self.tastes, size=len(tastes)), tastes)
        in_taste = (products - tastes - 1) // self.tastes + 1
        return _power_law(rng.random(len(tastes)), in_taste, exponent) * self.tastes + tastes

    def _edges(
        self,
        sources: range,
        rows: int,
        targets: int,
        rng: np.random.Generator,
        draw: Callable[[np.ndarray], np.ndarray],
    ) -> tuple[np.ndarray, np.ndarray]:
        """Exactly `rows` distinct pairs. `draw` gives a target for each source."""
        weights = np.minimum(1 + rng.pareto(1.8, len(sources)), 200)
        indices = np.arange(sources.start, sources.stop)
        degrees = rng.multinomial(max(rows - len(sources), 0), weights / weights.sum()) + (rows >= len(sources))
        keys = np.empty(0, np.int64)
        for attempt in itertools.count():
            left = np.repeat(indices, degrees)
            # Where the favourites are used up, any product will do.
            right = draw(left) if attempt < 20 else rng.integers(targets, size=len(left))
            keys = np.sort(np.concatenate([keys, left << 32 | right]))
            keys = keys[np.diff(keys, prepend=-1) != 0]
            if len(keys) == rows:
                break
            degrees = rng.multinomial(rows - len(keys), weights / weights.sum())
        return keys >> 32, keys & 0xFFFFFFFF

    def _purchases(
        self, users: range, rows: int, rng: np.random.Generator, kind: str, products: int, exponent: float
    ) -> pa.Table:
        def draw(buyers: np.ndarray) -> np.ndarray:
            second = rng.random(len(buyers)) < 0.25
            tastes = np.where(second, self._taste(buyers, 1), self._taste(buyers, 0))
            return self._pick(tastes, products, exponent, rng)

        buyers, bought = self._edges(users, rows, products, rng, draw)
        # Users drift: their second taste is bought later in the year than their first.
        share = rng.random(rows) ** np.where(bought % self.tastes == self._taste(buyers, 0), 1.1, 0.75)
        launch = self._launch(bought) if kind == "bundle" else 0.0
        timestamps = YEAR_START + np.ceil((launch + share * (1 - launch)) * YEAR_SECONDS).astype(np.int64)
        columns = {"user_id": _ids("u", buyers), f"{kind}_id": _ids(kind[0], bought)}
        return pa.table(columns | {"timestamp": pa.array(timestamps, pa.timestamp("s", "UTC"))})

    def _user_bundle(self, users: range, rows: int, rng: np.random.Generator) -> pa.Table:
        return self._purchases(users, rows, rng, "bundle", self.options.bundles, 0.99)

    def _user_item(self, users: range, rows: int, rng: np.random.Generator) -> pa.Table:
        return self._purchases(users, rows, rng, "item", self.options.items, 0.8)

    def _bundle_item(self, bundles: range, rows: int, rng: np.random.Generator) -> pa.Table:
        items = self.options.items
        left, right = self._edges(bundles, rows, items, rng, lambda b: self._pick(b % self.tastes, items, 0.5, rng))
        return pa.table({"bundle_id": _ids("b", left), "item_id": _ids("i", right)})

    def _users(self, users: range, rows: int, rng: np.random.Generator) -> pa.Table:
        indices = np.arange(users.start, users.stop)
        taste = self._taste(indices, 0)
        typical = rng.random((2, rows)) < 0.8
        regions = np.array(["north", "east", "south", "west"])
        return pa.table(
            {
                "user_id": _ids("u", indices),
                "age": np.clip(20 + 45 * taste / self.tastes + rng.normal(0, 4, rows), 16, 90).astype(np.int64),
                "gender": np.array(["f", "m"])[np.where(typical[0], taste % 2, rng.integers(2, size=rows))],
                "region": regions[np.where(typical[1], taste // 2 % 4, rng.integers(4, size=rows))],
            }
        )

    def _products(self, kind: str, products: range, usual_price: float, rng: np.random.Generator) -> pa.Table:
        indices = np.arange(products.start, products.stop)
        prices = np.round(usual_price * rng.lognormal(0, 0.5, len(indices)), 2)
        return pa.table(
            {
                f"{kind}_id": _ids(kind[0], indices),
                "title": _ids(f"{kind.capitalize()} ", indices),
                "category": _ids("category ", indices % self.tastes),
                "price": prices,
                "profit": np.round(prices * rng.uniform(0.05, 0.4, len(indices)), 2),
            }
        )

    def _bundles(self, bundles: range, rows: int, rng: np.random.Generator) -> pa.Table:
        launches = YEAR_START + (self._launch(np.arange(bundles.start, bundles.stop)) * YEAR_SECONDS).astype(np.int64)
        table = self._products("bundle", bundles, 40, rng)
        return table.append_column("available_from", pa.array(launches, pa.timestamp("s", "UTC")))

    def _items(self, items: range, rows: int, rng: np.random.Generator) -> pa.Table:
        return self._products("item", items, 6, rng)
