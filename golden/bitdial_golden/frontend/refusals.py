"""Words the one error that lists all that cannot be imported, with each cause once."""

import re
import shlex
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from bitdial_spec.errors import BitdialError

from .ir import Network, Node, ancestors

MAX_CAUSES = 8
MAX_KINDS = 6
"""How many kinds of operator are named for one cause."""
MAX_STOPS = 12


class Refusal(NamedTuple):
    """An operator of the source model that cannot be imported."""

    kind: str
    name: str
    reason: str


def refusal(refused: Iterable[Refusal], stops: Sequence[str] = ()) -> BitdialError:
    """Returns the error. `stops` names tensors at which the model could be cut before all that is refused."""
    causes: dict[str, list[Refusal]] = {}
    for each in refused:
        # Reasons that differ only in a shape or a size have one cause.
        causes.setdefault(re.sub(r"\d+(, \d+)*", "", each.reason), []).append(each)
    lines = [f"cannot import {sum(map(len, causes.values())):,} of the model's nodes:"]
    for group in list(causes.values())[:MAX_CAUSES]:
        lines.append(f"  {_counted(group)}: {textwrap.shorten(group[0].reason, 400)}")
    if len(causes) > MAX_CAUSES:
        lines.append(f"  and others, for {len(causes) - MAX_CAUSES} more causes")
    if 0 < len(stops) <= MAX_STOPS:
        names = shlex.quote(",".join(stops))
        lines.append(
            f"To import only what comes before, give --outputs {names} (in Python, a list as outputs=)."
        )
    return BitdialError("\n".join(lines))


def refusal_of_nodes(network: Network, reasons: Mapping[Node, str]) -> BitdialError:
    """Returns the error for these nodes. An operator that became several nodes gives its first reason."""
    by_operator: dict[tuple[str, str, str], Refusal] = {}
    for node, reason in reasons.items():
        by_operator.setdefault((node.kind, node.name, node.call), Refusal(node.kind, node.name, reason))
    return refusal(by_operator.values(), _stops(network, reasons))


def _counted(group: Sequence[Refusal]) -> str:
    """Returns the kinds of operator in a group, each with its count and its first name."""
    names: dict[str, list[str]] = {}
    for each in group:
        names.setdefault(each.kind, []).append(each.name)
    parts = [
        f"{kind:.60} {found[0]!r:.100}"
        if len(found) == 1
        else f"{len(found):,} x {kind:.60} (first {found[0]!r:.100})"
        for kind, found in names.items()
    ]
    more = [f"and {len(parts) - MAX_KINDS} other kinds"] if len(parts) > MAX_KINDS else []
    return ", ".join(parts[:MAX_KINDS] + more)


def _stops(network: Network, refused: Collection[Node]) -> list[str]:
    """Returns the names of the last tensors that follow a layer and depend on nothing that is refused."""
    results = [terminal.value for terminal in network.outputs if isinstance(terminal.value, Node)]
    names = {node: name for name, node in reversed(list(network.tensors.items()))}
    nodes, spoiled = ancestors(results), set(refused)
    useful: set[Node] = set()
    for node in nodes:
        if spoiled.intersection(node.variables):
            spoiled.add(node)
        if node.core_only or useful.intersection(node.variables):
            useful.add(node)
    needed, stops = set(results), []
    for node in reversed(nodes):
        if node in needed and node in useful:
            if node in spoiled or node not in names:
                needed.update(node.variables)
            else:
                stops.append(names[node])
    return stops[::-1]
