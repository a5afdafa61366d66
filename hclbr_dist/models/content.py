"""The content encoder: one dense layer over a node's attributes, whose output is added to the node's row."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn

from data_prep.dataset import KINDS, Dataset
from hclbr_common.sets import among
from hclbr_dist.config import Config
from hclbr_dist.distributed.ownership import Ownership
from hclbr_dist.models.vocabulary import Vocabulary
from hclbr_dist.ops.aggregate import AnyBlock, aggregate, placed
from hclbr_dist.ops.blocks import Block
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ops.memory import upload
from hclbr_dist.ops.shared_memory import shared_copy

# Sets how fast the layer learns beside the nodes' own rows.
INPUT_SCALE = 0.5


class Content(NamedTuple):
    """The encoder's input for some nodes, on its device."""

    tokens: AnyBlock
    # By kind, which of the nodes have a vector, and those vectors.
    vectors: dict[str, tuple[Tensor, Tensor]]


class Attributes:
    """The encoder's input for some rows, on the host."""

    def __init__(self, vocabulary: Vocabulary, count: int, parts: Iterable[tuple[str, np.ndarray, pa.RecordBatch]]):
        """A part is a kind, some rows, and their attributes. Rows rise from part to part."""
        lengths, tokens = np.zeros(count, np.int32), [np.empty(0, np.int32)]
        vectors: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
        for kind, rows, attributes in parts:
            own = vocabulary.tokens_of(kind, attributes)
            lengths[rows] = own.lengths
            tokens.append(own.values)
            if kind in vocabulary.vectors:
                present, matrix = vocabulary.vectors_of(kind, attributes)
                vectors.setdefault(kind, []).append((rows[present], matrix))
        self._tokens = CSR.from_lengths(lengths, np.concatenate(tokens))
        self._vectors = {kind: tuple(map(np.concatenate, zip(*own, strict=True))) for kind, own in vectors.items()}

    @classmethod
    def of_tables(cls, vocabulary: Vocabulary, dataset: Dataset, ownership: Ownership) -> "Attributes":
        """Those of a worker's rows."""
        parts = (
            (kind, batch["number"].to_numpy() + ownership.row_offset(kind), batch)
            for kind in KINDS
            for batch in dataset.attribute_batches(kind, numbers=ownership.numbers(kind))
        )
        return cls(vocabulary, ownership.row_count, parts)

    def share(self) -> None:
        """Move to memory that planner processes can map."""
        offsets = np.append(self._tokens.starts, self._tokens.ends[-1:])
        self._tokens = CSR.from_offsets(shared_copy(offsets), shared_copy(self._tokens.values))
        self._vectors = {kind: tuple(map(shared_copy, own)) for kind, own in self._vectors.items()}

    def take(self, rows: np.ndarray, device: torch.device) -> Content:
        tokens, vectors = self._tokens.take(rows).packed(), {}
        for kind, (holders, matrix) in self._vectors.items():
            at = np.flatnonzero(among(rows, holders))
            vectors[kind] = upload(at, device), upload(matrix[np.searchsorted(holders, rows[at])], device).float()
        scale = INPUT_SCALE / np.sqrt(np.maximum(tokens.lengths, 1), dtype=np.float32)
        return Content(placed(Block(tokens, scale), device), vectors)


def attributes_of(dataset: Dataset, kind: str, numbers: np.ndarray) -> pa.RecordBatch:
    """A row for each of some sorted numbers."""
    found = [batch.filter(among(batch["number"].to_numpy(), numbers)) for batch in dataset.attribute_batches(kind)]
    rows = pa.concat_batches(found) if found else pa.record_batch({"number": numbers})
    return rows.take(pc.index_in(numbers, rows["number"].cast(pa.int64())))


def attribute_bytes(dataset: Dataset, config: Config) -> int:
    """What all nodes' `Attributes` take, judged from a sample."""
    vocabulary, total = Vocabulary.fit(dataset, config), 0
    for kind in KINDS:
        if vocabulary and (rows := next(dataset.attribute_batches(kind), None)) is not None:
            tokens = len(vocabulary.tokens_of(kind, rows[:1000]).values) / len(rows[:1000])
            width = len(vocabulary.vectors[kind]["mean"]) if kind in vocabulary.vectors else 0
            total += int(dataset.counts[kind] * (4 + 4 * tokens + 2 * width))
    return total


class ContentEncoder(nn.Module):
    """It starts at zero, so it holds only what training has found in the attributes."""

    def __init__(self, vocabulary: Vocabulary, width: int) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.tokens = nn.Parameter(torch.zeros(max(len(vocabulary.tokens), 1), width))
        shapes = {kind: (len(fitted["mean"]), width) for kind, fitted in vocabulary.vectors.items()}
        self.vectors = nn.ParameterDict({kind: torch.zeros(shape) for kind, shape in shapes.items()})

    def forward(self, content: Content) -> Tensor:
        encoded = aggregate(content.tokens, self.tokens)
        for kind, (rows, vectors) in content.vectors.items():
            encoded = encoded.index_add(0, rows, vectors @ self.vectors[kind], alpha=INPUT_SCALE)
        return encoded

    @torch.no_grad()
    def of_rows(self, kind: str, attributes: pa.RecordBatch) -> Tensor:
        rows = np.arange(len(attributes))
        return self(Attributes(self.vocabulary, len(rows), [(kind, rows, attributes)]).take(rows, self.tokens.device))

    @torch.no_grad()
    def inherit(self, earlier: "ContentEncoder") -> None:
        """Take over the weights of the tokens that both know."""
        theirs = {token: row for row, token in enumerate(earlier.vocabulary.tokens)}
        ours = {row: theirs[token] for row, token in enumerate(self.vocabulary.tokens) if token in theirs}
        self.tokens[list(ours)] = earlier.tokens[list(ours.values())].to(self.tokens.device)
