"""Checks that the tables speak of the same users, bundles and items."""

from data_prep.dataset import RELATIONS, ends
from data_prep.numbering import Numbered
from data_prep.tables import Tables, present_in
from hclbr_common.errors import InputError

# Each kind's tables that must meet. Order lines need not sell any item both alone and in a bundle.
_MEETINGS = (
    ("bundle", "user_bundle", "bundle_item"),
    ("user", "user_bundle", "user_item"),
    ("item", "bundle_item", "user_item"),
    ("user", "user_bundle", "users"),
    ("bundle", "user_bundle", "bundles"),
    ("item", "bundle_item", "items"),
)
_OVERRIDE = "or pass --allow-unmatched if that is right."


def check_matching(numbered: dict[str, Numbered], tables: Tables, declared: dict[str, int], from_orders: bool) -> None:
    for kind, count in declared.items():
        if numbered[kind].count > count:
            names = numbered[kind].examples
            strays = {name: [i for i in ids if not i.isdigit() or int(i) >= count] for name, ids in names.items()}
            table = max(strays, key=lambda name: len(strays[name]))
            raise InputError(
                f"{tables.origin(table)} has {kind} IDs outside the {count:,} that the data_size file declares, "
                f"such as {strays[table][:3]}. See whether its columns are swapped, {_OVERRIDE}"
            )
    for kind, first, second in _MEETINGS:
        found = numbered[kind]
        sizes = found.count_in(first), found.count_in(second)
        if not all(sizes) or (from_orders and tables.origin(first) == tables.origin(second)):
            continue
        shared = found.count_in(first, second)
        # Nearly every bundle that sells has contents, but many users may lack items, and many items users.
        apart = shared <= 0.01 * min(sizes)
        if shared < 0.5 * (sizes[0] if second == "bundle_item" else min(sizes)):
            for suspect, other in ((first, second), (second, first)):
                _check_not_swapped(kind, suspect, other, numbered, tables, apart)
        if apart:
            raise InputError(
                f"{tables.origin(first)} and {tables.origin(second)} share {shared} {kind} IDs: one has "
                f"{found.examples[first][:3]} and the other {found.examples[second][:3]}. "
                f"Export both with the same IDs and in the right columns, {_OVERRIDE}"
            )


def _check_not_swapped(
    kind: str, suspect: str, other: str, numbered: dict[str, Numbered], tables: Tables, apart: bool
) -> None:
    """Refuse a table whose opposite column fits `other` far better than its own does."""
    if "_" not in suspect:
        return
    (opposite,) = set(ends(suspect)) - {kind}
    examples, own = numbered[opposite].examples[suspect], numbered[kind].examples[suspect]
    met = present_in(tables.pieces[other], kind, examples)
    if len(met) <= 0.9 * len(examples):
        return
    # Small integers meet any others, so the swap must also mend the second column, if a table can tell.
    witnesses = [t for t in (*RELATIONS, f"{opposite}s") if t != suspect and t in numbered[opposite].examples]
    if witnesses:
        is_swapped = any(present_in(tables.pieces[table], opposite, own) for table in witnesses)
    else:
        is_swapped = not (apart and all(one.isdigit() for one in met))
    if is_swapped:
        raise InputError(
            f"{tables.origin(suspect)} seems to have its columns swapped: its {opposite} IDs, such as "
            f"{sorted(met)[:3]}, are the {kind} IDs of {tables.origin(other)}. Swap them, {_OVERRIDE}"
        )
