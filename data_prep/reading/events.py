"""What a row says happened, from its event, status, quantity and rating columns."""

from collections import Counter
from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_prep.reading.amounts import as_counts
from data_prep.reading.arrays import without_placeholders
from data_prep.reading.columns import tidy

WORD_COLUMNS = ("line_type", "status", "payment_status", "rating")
EVENT_COLUMNS = (*WORD_COLUMNS, "quantity", "returned")
_STATUSES = ("status", "payment_status")
MOST_WORDS_COUNTED = 40


class Event(IntEnum):
    """Where a row's columns differ, the later of these wins."""

    UNKNOWN = 0
    PURCHASE = 1
    VIEW = 2
    # These two statuses may be the fate of their own line, or new lines that undo a sale. See `returns`.
    CANCELLED = 3
    REFUNDED = 4
    RETURN = 5
    IGNORE = 6
    DISLIKE = 7


def _any_word(*patterns: str) -> str:
    return rf"(^|_)({'|'.join(patterns)})(_|$)"


_UNDONE = r"(return(s|ed)?|refund(s|ed)?|charge_?back|charged_back|revers(al|ed)|credit_(note|memo)|rma)"
_CALLED_OFF = r"(cancel(s|l?ed|l?ation)?|void(ed)?)"
_UNDOING = f"({_UNDONE}|{_CALLED_OFF})"
_NEGATED = _any_word(
    f"(partial(ly)?|partly|part|not|no|non|never)_{_UNDOING}",
    f"{_UNDOING}_partial(ly)?",
    "(return|refund|cancel|cancell?ation|charge_?back)(_request)?_(denied|rejected|declined|failed|cancell?ed)",
)
_DISLIKE = "dislike[ds]?|thumbs?_?down|down_?voted?|not_interested|negative|hide"
# These statuses show that money was paid, whatever the row's other columns seem to say.
_PAID = _any_word("paid", "shipped", "delivered", "fulfilled", "invoiced")
# The first that matches decides. A negated undoing has been replaced by "purchase" by then.
_MEANINGS = (
    (Event.REFUNDED, _any_word(_UNDONE)),
    (Event.CANCELLED, _any_word(_CALLED_OFF)),
    (Event.DISLIKE, _any_word(_DISLIKE)),
    (Event.IGNORE, _any_word("removed?(_?from_?[a-z]+)?", "un(like|follow|save)(d|ed)?", "skip(ped)?", "impressions?")),
    (Event.IGNORE, _any_word("fail(ed|ure)", "declined", "rejected", "abandoned", "fraud")),
    (Event.IGNORE, _any_word("unpaid", "not?_(paid|purchased?|bought|sale)")),
    (Event.VIEW, _any_word("(page|product|item)?view(s|ed)?", "pv", "(click|play|listen|watch)(s|ed)?")),
    (Event.PURCHASE, _any_word("purchase[ds]?", "bought")),
    (Event.VIEW, _any_word("cart", "add(ed)?_?to_?[a-z]+", "wish_?list(ed)?", "(begin|start)_checkout", "fav")),
    (Event.VIEW, _any_word("like[ds]?", "saved?", "favou?rited?", "follow(ed)?", "thumbs?_?up", "stream(ed)?")),
    (Event.PURCHASE, _any_word("buy", "sales?", "sold", "order(s|ed)?", "transaction", "completed?", "confirmed")),
    (Event.PURCHASE, _PAID),
)
# A flag, or the date of the return.
_IS_RETURNED = r"^(1|1_0|true|t|yes|y|x|\d+_\w+_\d\d.*)$"


def _tidied(words: pa.Array) -> pa.Array:
    spaced = pc.utf8_lower(pc.replace_substring_regex(words, r"([a-z])([A-Z])", r"\1_\2"))
    return pc.utf8_trim(pc.replace_substring_regex(spaced, r"[^\pL\pN]+", "_"), "_")


def _matching(text: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False)


def _meanings(words: pa.Array, column: str, mapped: dict[str, str]) -> np.ndarray:
    tidied = pc.replace_substring_regex(_tidied(words), _NEGATED, "_purchase_")
    matches = [_matching(tidied, pattern) for _, pattern in _MEANINGS]
    events = np.select(matches, [event for event, _ in _MEANINGS], Event.UNKNOWN).astype(np.int8)
    if column == "line_type":
        events[(events == Event.REFUNDED) | (events == Event.CANCELLED)] = Event.RETURN
    elif column == "rating":
        # Such a column may hold prose, so only the whole cell counts, and only against the product.
        is_negative = _matching(words, r"^[-−][\d.,]*[1-9][\d.,]*$") | _matching(tidied, f"^({_DISLIKE})$")
        events = np.where(is_negative, Event.DISLIKE, Event.UNKNOWN).astype(np.int8)
    elif column == "returned":
        events[_matching(tidied, _IS_RETURNED)] = Event.REFUNDED
    if mapped and column != "returned":
        meanings = {_spelling(str(word)): Event[meaning.upper()] for word, meaning in mapped.items()}
        given = zip(words.to_pylist(), events, strict=True)
        events[:] = [meanings.get(_spelling(word), event) for word, event in given]
    return events


def _spelling(word: str) -> str:
    """So that `1` names a rating of 1.0, but not one of -1."""
    try:
        return str(float(word))
    except ValueError:
        return tidy(word)


def event_columns(raw: dict[str, pa.Array]) -> dict[str, pa.Array]:
    """A nested column that happens to have such a name says nothing of events."""
    nested = {name for name, column in raw.items() if pa.types.is_nested(column.type)}
    return {name: raw[name] for name in EVENT_COLUMNS if name in raw and name not in nested}


class EventReader:
    def __init__(self, mapped: dict[str, str]) -> None:
        self._mapped = mapped
        # Rows by column, word and meaning.
        self.counts: Counter[tuple[str, str, str]] = Counter()

    def read(self, raw: dict[str, pa.Array], counted: pa.Array) -> tuple[np.ndarray, dict[str, pa.Array]]:
        """Each row's event, and the columns by which a return is set against a sale."""
        has_words = not raw.keys().isdisjoint(("line_type", *_STATUSES))
        events = np.full(len(counted), Event.UNKNOWN if has_words else Event.PURCHASE, np.int8)
        is_paid = np.zeros(len(counted), bool)
        details: dict[str, pa.Array] = {}
        for column in (name for name in (*WORD_COLUMNS, "returned") if name in raw):
            text = without_placeholders(raw[column].cast(pa.string())).fill_null("")
            words, rows = (encoded := text.dictionary_encode()).dictionary, encoded.indices.to_numpy()
            meanings = _meanings(words, column, self._mapped)
            np.maximum(events, meanings[rows], out=events)
            if column in _STATUSES:
                is_paid |= ((meanings == Event.PURCHASE) & _matching(_tidied(words), _PAID))[rows]
            if column in ("line_type", *_STATUSES):
                details.setdefault("word", text)
            if column in WORD_COLUMNS:
                self._count(column, words, meanings, encoded.indices.filter(counted).to_numpy())
        events[is_paid & (events == Event.VIEW)] = Event.PURCHASE
        quantities = np.ones(len(events))
        if "quantity" in raw:
            details["quantity"] = pc.abs(signed := as_counts(raw["quantity"]))
            quantities = signed.to_numpy(zero_copy_only=False)
        if "returned" in raw:
            # It may be how many were returned, or how much was refunded.
            in_full = as_counts(raw["returned"]).to_numpy(zero_copy_only=False) >= quantities
            events[in_full & (quantities > 0) & (events <= Event.PURCHASE)] = Event.REFUNDED
        events[(quantities < 0) & (events < Event.RETURN)] = Event.RETURN
        events[(quantities == 0) & (events <= Event.PURCHASE)] = Event.IGNORE
        return events, details

    def _count(self, column: str, words: pa.Array, meanings: np.ndarray, rows: np.ndarray) -> None:
        counts = np.bincount(rows, minlength=len(words))
        for at in np.argsort(-counts, kind="stable")[:MOST_WORDS_COUNTED]:
            self.counts[column, words[at].as_py()[:60], Event(meanings[at]).name.lower()] += int(counts[at])
