"""The errors that users are meant to see."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake in what the user gave. The message names the place, the cause and the remedy."""


class Damaged(InputError):
    """A stored file is missing, or is not what was written."""

    def __str__(self) -> str:
        return f"{self.args[0]} is missing or damaged. Copy it again, or prepare or train into a new folder."


class Diverged(ArithmeticError):
    """The loss stopped being finite. Running again would only repeat that."""


class Pruned(Exception):
    """A sweep has no more use for this run."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence offering the choice nearest to a misspelt word, or else all of them."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(choices)}."
