"""What a row says happened, from its event, status, quantity and rating columns."""

from collections import Counter
from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_prep.reading.amounts import as_counts
from data_prep.reading.arrays import without_placeholders
from data_prep.reading.columns import tidy

WORD_COLUMNS = ("line_type", "status", "rating")
EVENT_COLUMNS = (*WORD_COLUMNS, "quantity", "returned")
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
# The first that matches decides.
_MEANINGS = (
    (Event.PURCHASE, _any_word(f"(partial(ly)?|partly|part|not|no|non|never)_{_UNDOING}")),
    (Event.PURCHASE, _any_word(f"{_UNDOING}_(partial|denied|rejected|declined|failed|cancell?ed)")),
    (Event.REFUNDED, _any_word(_UNDONE)),
    (Event.CANCELLED, _any_word(_CALLED_OFF)),
    (Event.DISLIKE, _any_word("dislike[ds]?", "thumbs?_?down", "down_?voted?", "not_interested", "negative", "hide")),
    (Event.IGNORE, _any_word("removed?(_?from_?[a-z]+)?", "un(like|follow|save)(d|ed)?", "skip(ped)?", "impressions?")),
    (Event.IGNORE, _any_word("fail(ed|ure)", "declined", "rejected", "abandoned", "unpaid", "not_paid", "fraud")),
    (
        Event.VIEW,
        _any_word(
            "(page|product|item)?view(s|ed)?", "click(s|ed)?", "play(s|ed)?", "listen(s|ed)?", "watch(ed)?", "pv"
        ),
    ),
    (Event.PURCHASE, _any_word("purchase[ds]?", "bought")),
    (Event.VIEW, _any_word("cart", "add(ed)?_?to_?[a-z]+", "wish_?list(ed)?", "(begin|start)_checkout", "fav")),
    (Event.VIEW, _any_word("like[ds]?", "saved?", "favou?rited?", "follow(ed)?", "thumbs?_?up", "stream(ed)?")),
    (Event.PURCHASE, _any_word("buy", "sales?", "sold", "order(s|ed)?", "transaction")),
    (Event.PURCHASE, _any_word("paid", "completed?", "shipped", "delivered", "fulfilled", "invoiced?", "confirmed")),
)
_TRUE_WORDS = ("1", "1_0", "true", "t", "yes", "y", "x")


def _meanings(words: pa.Array, column: str, mapped: dict[str, str]) -> np.ndarray:
    spaced = pc.utf8_lower(pc.replace_substring_regex(words, r"([a-z])([A-Z])", r"\1_\2"))
    tidied = pc.utf8_trim(pc.replace_substring_regex(spaced, r"[^\pL\pN]+", "_"), "_")
    matches = [pc.match_substring_regex(tidied, pattern).to_numpy(zero_copy_only=False) for _, pattern in _MEANINGS]
    events = np.select(matches, [event for event, _ in _MEANINGS], Event.UNKNOWN).astype(np.int8)
    if column == "line_type":
        events[(events == Event.REFUNDED) | (events == Event.CANCELLED)] = Event.RETURN
    elif column == "rating":
        events[as_counts(words).to_numpy(zero_copy_only=False) < 0] = Event.DISLIKE
    elif column == "returned":
        events[pc.is_in(tidied, pa.array(_TRUE_WORDS)).to_numpy(zero_copy_only=False)] = Event.REFUNDED
    if mapped and column != "returned":
        meanings = {_spelling(str(word)): Event[meaning.upper()] for word, meaning in mapped.items()}
        events[:] = [
            meanings.get(_spelling(word), event) for word, event in zip(words.to_pylist(), events, strict=True)
        ]
    return events


def _spelling(word: str) -> str:
    """So that `1` names a rating of 1.0, but not one of -1."""
    try:
        return str(float(word))
    except ValueError:
        return tidy(word)


class EventReader:
    def __init__(self, mapped: dict[str, str]) -> None:
        self._mapped = mapped
        # Rows by column, word and meaning.
        self.counts: Counter[tuple[str, str, str]] = Counter()

    def read(self, raw: dict[str, pa.Array], counted: pa.Array) -> tuple[np.ndarray, pa.Array | None]:
        """Each row's event, and the size of its quantity if there is such a column."""
        events = np.full(
            len(counted), Event.UNKNOWN if raw.keys() & {"line_type", "status"} else Event.PURCHASE, np.int8
        )
        for column in raw.keys() & {*WORD_COLUMNS, "returned"}:
            encoded = without_placeholders(raw[column].cast(pa.string())).fill_null("").dictionary_encode()
            meanings = _meanings(encoded.dictionary, column, self._mapped)
            np.maximum(events, meanings[encoded.indices.to_numpy()], out=events)
            rows = np.bincount(encoded.indices.filter(counted).to_numpy(), minlength=len(meanings))
            for at in np.argsort(-rows, kind="stable")[: MOST_WORDS_COUNTED * (column in WORD_COLUMNS)]:
                self.counts[column, encoded.dictionary[at].as_py()[:60], Event(meanings[at]).name.lower()] += int(
                    rows[at]
                )
        if "quantity" not in raw:
            return events, None
        quantities = as_counts(raw["quantity"])
        signed = quantities.to_numpy(zero_copy_only=False)
        events[(signed < 0) & (events < Event.RETURN)] = Event.RETURN
        events[(signed == 0) & (events <= Event.PURCHASE)] = Event.IGNORE
        return events, pc.abs(quantities)
