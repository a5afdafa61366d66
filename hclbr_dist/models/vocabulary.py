"""From attributes to the content encoder's input: tokens for categories, numbers and words, and `vector` columns."""

from collections import Counter
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_prep.dataset import Dataset
from data_prep.reading.attributes import attribute_numbers, attribute_text, bin_edges
from data_prep.reading.vectors import VECTOR, as_vectors
from hclbr_common.checksums import read_checked, write_checked
from hclbr_common.errors import Damaged, InputError
from hclbr_common.sets import sorted_set
from hclbr_common.storage import Location
from hclbr_dist.config import Config
from hclbr_dist.ops.csr import CSR

VOCABULARY = "vocabulary.json"
MOST_TOKENS, MOST_WORDS, MOST_COLUMNS, QUANTILES = 1 << 14, 32, 64, 16
# A rarer token would only stand for its nodes' IDs. Users' must also be too common to single anyone out.
FEWEST_NODES = {"user": 10, "bundle": 2, "item": 2}
# They say nothing of what a product is.
_UNUSED = {"number", "profit", "available_from", "available_to"}


def _describe(kind: str, name: str, column: pa.Array) -> dict[str, Any]:
    """Which tokens a column gives: its value, the quantile bin of its number, and its words."""
    text, numbers = attribute_text(column).drop_null(), attribute_numbers(column)
    numbers = numbers[np.isfinite(numbers)]
    if len(numbers) > 0.9 * len(text):
        edges = bin_edges(numbers, QUANTILES)
        # Whole numbers may be codes.
        return {"value": name != "price" and bool((numbers % 1 == 0).all()), "edges": edges, "words": False}
    is_prose = name == "title" or 2 * len(text.unique()) > len(text) or any("|" in v for v in text[:100].to_pylist())
    return {"value": name != "title", "edges": [], "words": is_prose and kind != "user"}


def _tokens(label: str, form: dict[str, Any], values: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """The tokens of some values, each with its value's position. Bundles and items share their words."""
    text, every, found = attribute_text(values), np.arange(len(values)), []
    if form["value"]:
        found.append((every, pc.binary_join_element_wise(label, text, "=")))
    if form["edges"]:
        numbers = attribute_numbers(values)
        bins = pa.array(np.searchsorted(form["edges"], numbers), mask=~np.isfinite(numbers))
        found.append((every, pc.binary_join_element_wise(label, bins.cast(pa.string()), "#")))
    if form["words"]:
        # Scripts without spaces are taken a character at a time.
        spaced = pc.replace_substring_regex(text, r"[\p{Han}\p{Hiragana}\p{Katakana}]", r" \0 ")
        words = pc.utf8_split_whitespace(pc.replace_substring_regex(spaced, r"[^\pL\pM\pN ]+", " "))
        words = pc.list_slice(words, 0, MOST_WORDS)
        found.append((pc.list_parent_indices(words).to_numpy(), pc.list_flatten(words)))
    positions, tokens = zip((every[:0], text[:0]), *found, strict=True)
    return np.concatenate(positions), pa.concat_arrays(tokens)


def _matrix(kind: str, column: pa.Array, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Which rows have a vector, and those vectors."""
    if lengths := set(pc.list_value_length(column).drop_null().unique().to_pylist()) - {width}:
        raise InputError(f"Some {kind} vectors have {width} numbers and some {min(lengths)}. Give them one length.")
    rows = np.flatnonzero(column.is_valid().to_numpy(zero_copy_only=False))
    return rows, pc.list_flatten(column).to_numpy(zero_copy_only=False).reshape(len(rows), width)


@dataclass
class Vocabulary:
    tokens: list[str]
    # By kind and name, the tokens that each column gives.
    columns: dict[str, dict[str, dict[str, Any]]]
    # By kind, the mean of the vectors and their usual distance from it.
    vectors: dict[str, dict[str, Any]]

    @classmethod
    def fit(cls, dataset: Dataset, config: Config) -> "Vocabulary | None":
        """From each kind's first rows, which are a fair sample. None if the encoder is off, or has nothing to read."""
        fitted, counts = cls([], {}, {}), Counter[str]()
        for kind in dataset.manifest["attributes"] if config.features == "auto" and config.has_embeddings else ():
            if (sample := next(dataset.attribute_batches(kind), None)) is None:
                continue
            for name in [name for name in sample.schema.names if name not in _UNUSED][:MOST_COLUMNS]:
                if not pa.types.is_nested(sample[name].type) and not pa.types.is_temporal(sample[name].type):
                    form = _describe(kind, name, sample[name])
                    found = pc.value_counts(_tokens(f"{kind}.{name}", form, sample[name])[1].drop_null()).to_pylist()
                    if common := {e["values"]: e["counts"] for e in found if e["counts"] >= FEWEST_NODES[kind]}:
                        fitted.columns.setdefault(kind, {})[name] = form
                        counts.update(common)
            if VECTOR in sample.schema.names and pa.types.is_list(sample[VECTOR].type):
                fitted._fit_vectors(kind, dataset)
        fitted.tokens = sorted(counts.keys() - {""}, key=lambda token: (-counts[token], token))[:MOST_TOKENS]
        return fitted if fitted.tokens or fitted.vectors else None

    def _fit_vectors(self, kind: str, dataset: Dataset) -> None:
        for batch in dataset.attribute_batches(kind, [VECTOR]):
            if len(given := batch[VECTOR].drop_null()) >= FEWEST_NODES[kind]:
                _, matrix = _matrix(kind, given, len(given[0]))
                spread = float(np.sqrt(matrix.var(0, np.float64).sum())) or 1.0
                self.vectors[kind] = {"mean": matrix.mean(0, np.float64).tolist(), "spread": spread}
                return

    @classmethod
    def stored_in(cls, folder: Location, needed: bool) -> "Vocabulary | None":
        try:
            return cls(**read_checked(folder / VOCABULARY)) if needed else None
        except TypeError as error:
            raise Damaged(folder / VOCABULARY) from error

    @classmethod
    def kept_in(
        cls, folders: list[Location], resuming: bool, dataset: Dataset, config: Config, writes: bool
    ) -> "Vocabulary | None":
        """A resumed run takes it from the first folder, since its checkpoints were made with that one."""
        vocabulary = cls.fit(dataset, config)
        vocabulary = cls.stored_in(folders[0], needed=vocabulary is not None) if resuming else vocabulary
        if vocabulary and writes:
            for folder in folders:
                write_checked(folder / VOCABULARY, asdict(vocabulary))
        return vocabulary

    @cached_property
    def _known(self) -> pa.Array:
        return pa.array(self.tokens, pa.string())

    def tokens_of(self, kind: str, rows: pa.RecordBatch) -> CSR:
        """Each row's distinct known tokens."""
        keys = [np.empty(0, np.int64)]
        for name, form in self.columns.get(kind, {}).items():
            if name in rows.schema.names:
                coded = pc.dictionary_encode(attribute_text(rows[name]), null_encoding="encode")
                positions, tokens = _tokens(f"{kind}.{name}", form, coded.dictionary)
                numbers = pc.index_in(tokens, self._known).fill_null(-1).to_numpy()
                by_value = CSR.from_keys(np.sort((positions << 32 | numbers)[numbers >= 0]), len(coded.dictionary))
                keys.append(by_value.take(coded.indices.to_numpy()).keys())
        return CSR.from_keys(sorted_set(np.concatenate(keys)), len(rows))

    def vectors_of(self, kind: str, rows: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
        """Which rows have a vector, and those vectors, centred and of about unit length."""
        fitted = self.vectors[kind]
        column = as_vectors(rows[VECTOR] if VECTOR in rows.schema.names else pa.nulls(len(rows)), f"{kind}s")
        if column is None:
            raise InputError(f"A {kind}'s {VECTOR} is not a list of numbers. Give one, or leave it out.")
        present, matrix = _matrix(kind, column, len(fitted["mean"]))
        return present, ((matrix - np.float32(fitted["mean"])) / fitted["spread"]).astype(np.float16)
