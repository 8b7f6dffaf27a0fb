"""Checks the names of the tensors at which a user cuts a model."""

import difflib
from collections.abc import Collection, Iterable

from bitdial_spec.errors import BitdialError

MAX_COMPARED = 5000
"""Only this many of a model's names are searched for one like a wrong name, since that is slow."""


def output_names(outputs: object) -> tuple[str, ...]:
    """Returns the names in the user's `outputs`, which is None, one name or several."""
    if outputs is None:
        return ()
    names = tuple(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else (outputs,)
    if not names or not all(isinstance(name, str) and name for name in names):
        raise BitdialError(f"outputs must be a tensor's name or a list of names, not {outputs!r:.100}")
    if len(set(names)) < len(names):
        raise BitdialError(f"outputs names {max(names, key=names.count)!r} more than once")
    return tuple(map(str, names))


def check_names(wanted: Iterable[str], known: Collection[str], what: str) -> None:
    """Refuses a name that is not `known`, and offers those most like it. `what` says what they name."""
    for name in wanted:
        if name not in known:
            last = [each for each in known if each][-MAX_COMPARED:]
            alike = [each for each in last if name in each][:3] or difflib.get_close_matches(name, last)
            offer = ", ".join(f"{each!r:.100}" for each in alike or last[-3:])
            hint = f"; {'the nearest' if alike else 'the last'} names are {offer}" if offer else ""
            raise BitdialError(f"the model has no {what} called {name!r:.100}{hint}")
