"""Writes a state for ranking. Each worker adds its own nodes."""

from collections.abc import Sequence

import numpy as np

from data_prep.dataset import BACKTEST, DISLIKES, INTERACTIONS, KINDS, Dataset, Split, ends, reverse, share
from hclbr_common.sets import marks
from hclbr_dist.distributed.process_group import ProcessGroup
from hclbr_dist.graph.fold_in import stored_inputs
from hclbr_dist.graph.inference import Inference
from hclbr_dist.graph.shards import read_csr, read_lists
from hclbr_dist.models.vocabulary import Vocabulary
from hclbr_dist.ops.csr import CSR
from hclbr_dist.ranking.words import bundle_words, weights_of
from hclbr_dist.store.arrays import ArrayWriter
from hclbr_dist.store.snapshot import MOST_USERS_LISTED, RETURNED, Links
from hclbr_dist.training.recency import Clock, write_history

USERS_AT_ONCE = 1 << 19


def product_tokens(dataset: Dataset, vocabulary: Vocabulary | None) -> dict[str, CSR]:
    """Those of every bundle and item, if either kind has any."""
    if not vocabulary or not vocabulary.columns.keys() & KINDS[1:]:
        return {}
    tokens = {}
    for kind in KINDS[1:]:
        lengths, values = np.zeros(dataset.counts[kind], np.int32), [np.empty(0, np.int32)]
        for rows in dataset.attribute_batches(kind) if kind in vocabulary.columns else ():
            lengths[rows["number"].to_numpy()] = (own := vocabulary.tokens_of(kind, rows)).lengths
            values.append(own.values)
        tokens[kind] = CSR.from_lengths(lengths, np.concatenate(values))
    return tokens


def write_links(
    writer: ArrayWriter,
    dataset: Dataset,
    splits: Sequence[Split],
    group: ProcessGroup,
    tokens: dict[str, CSR],
    ranked: np.ndarray | None = None,
) -> None:
    """A state in which only some users are `ranked` leaves out the lists that their walks never reach."""
    wanted: dict[str, np.ndarray] = {}
    clock = Clock(dataset, splits)
    writer.facts["events"] = {ends(relation)[1]: list(dataset.event_facts(relation)) for relation in INTERACTIONS}
    for relation in Links._fields:
        source, target = ends(relation)
        own = share(dataset.counts[source], group.rank, group.size)
        if ranked is not None and relation == "user_item":
            wanted[relation] = marks(ranked - own.start, len(own))
        most = MOST_USERS_LISTED if target == "user" else None
        lists, degrees = read_lists(dataset, relation, own, splits, wanted.get(relation), most)
        writer.add_csr(relation, lists)
        if dataset.event_facts(relation):
            write_history(writer, dataset, relation, splits, lists, clock, group)
        if relation == "bundle_item" and tokens:
            weights = weights_of(*tokens.values())
            items = share(dataset.counts["item"], group.rank, group.size)
            described = bundle_words(tokens["bundle"].take(slice(own.start, own.stop)), lists, tokens["item"], weights)
            writer.add_csr("bundle_words", described)
            writer.add_csr("item_words", tokens["item"].take(slice(items.start, items.stop)))
            writer.add_once("word_weights", weights)
        if target == "user":
            writer.add(f"{source}_popularity", degrees.astype(np.float32))
        elif ranked is not None and source == "user":
            owned = marks(lists.take(ranked - own.start).packed().values, dataset.counts[target]).astype(np.int32)
            products = share(dataset.counts[target], group.rank, group.size)
            wanted[reverse(relation)] = group.all_reduce(owned)[products.start : products.stop] > 0
            if relation in wanted:
                writer.add(f"{relation}_degrees", degrees)
    users = share(dataset.counts["user"], group.rank, group.size)
    for relation in (name for name in DISLIKES if name in dataset.manifest["edges"]):
        writer.add_csr(relation, read_csr(dataset, relation, users, splits))
    if splits == BACKTEST and dataset.edge_count("user_bundle", [Split.RETURNED]):
        writer.add_csr(RETURNED, read_csr(dataset, "user_bundle", users, [Split.RETURNED]))


def write_vectors(
    writer: ArrayWriter, inference: Inference, group: ProcessGroup, ranked: np.ndarray | None = None
) -> None:
    """`ranked` are some of this worker's users, in order. Without them, it is a state that serves anyone."""
    for name, hops, kind in stored_inputs(inference.model) if ranked is None else ():
        # In the full plan, every worker has them all.
        add = writer.add if inference.model.config.plan == "sampled" else writer.add_once
        add(name, inference.kept_rows(hops, kind).cpu().numpy())
    writer.add_once("bundle_vectors", inference.all_bundles().cpu().numpy())
    users = ranked if ranked is not None else share(inference.counts["user"], group.rank, group.size)
    # Every worker makes the same number of passes.
    for first in range(0, max(*group.all_gather(len(users)), 1), USERS_AT_ONCE):
        writer.add("user_vectors", inference.vectors("user", users[first : first + USERS_AT_ONCE]).cpu().numpy())
    if ranked is not None:
        writer.add("users_with_vectors", ranked)
