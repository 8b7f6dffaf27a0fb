"""Assigns each node of a network to the core or to the host, and builds the float graph.

Whatever leads to a convolution, a linear layer or a pool must run on the core. The nodes after the last of
those get layers too where they can, and `handover` chooses which of these are kept. The host does the rest.
"""

import numpy as np
from msgspec import structs

from bitdial_spec.errors import BitdialError
from bitdial_spec.limits import MAX_LAYERS, MAX_WEIGHTS, check_limit

from ...graph import Graph
from ..ir import Network, Node, Primitive, Unsupported, ancestors
from ..refusals import refusal_of_nodes
from .emit import Emitter
from .fuse import fuse
from .handover import Handover, use_host_forms
from .input_layout import place_input
from .postprocess import build_boundary
from .prelude import split_prelude
from .rewrite import find_layers, find_products
from .whole_numbers import whole_numbers


def lower(network: Network) -> Graph:
    """Returns the network's float graph, or raises one error that lists every node that cannot run."""
    results = [terminal.value for terminal in network.outputs if isinstance(terminal.value, Node)]
    use_host_forms(results)
    find_layers(results)
    prelude, inputs = split_prelude(network.inputs, results)
    find_products(results)
    nodes = ancestors(results)
    emitter = Emitter(required=set(ancestors(node for node in nodes if node.core_only)))
    draft, views = emitter.draft, emitter.views
    readers: dict[Node, list[Node]] = {}
    for node in nodes:
        for source in node.variables:
            readers.setdefault(source, []).append(node)
    ports, integer_inputs = [], []
    for terminal in inputs:
        assert isinstance(terminal.value, Node)
        port, views[terminal.value] = place_input(terminal, draft.names.claim(terminal.name), readers)
        draft.shapes |= views[terminal.value].tensors
        ports.append(port)
        if np.dtype(terminal.dtype).kind != "f":
            integer_inputs.append(terminal.value)
    if reasons := {node: reason for node in nodes if (reason := _assign(node, emitter))}:
        raise refusal_of_nodes(network, reasons)
    whole = whole_numbers(nodes, integer_inputs)
    read, computed = Handover(results, whole, views, draft.layers).choose()
    outputs = {node: views[node] for node in read}
    boundary = build_boundary(tuple(ports), network.outputs, outputs, computed, whole, draft.names)
    if not boundary.outputs:
        raise BitdialError("none of the model's outputs depends on its inputs")
    graph = fuse(draft, structs.replace(boundary, prelude=prelude))
    check_limit("the model", len(graph.layers), "layers", MAX_LAYERS)
    check_limit("the model", sum(conv.weights.numel() for conv in graph.convs), "weights", MAX_WEIGHTS)
    return graph


def _assign(node: Node, emitter: Emitter) -> str | None:
    """Gives a node layers on the core if it can.

    Returns the reason if neither the core nor the host can run it. One that is left to the host gets no view.
    """
    required, refused = node in emitter.required, node.op == Primitive.REFUSED
    try:
        if required or refused or all(source in emitter.views for source in node.variables):
            emitter.views[node] = emitter.emit(node)
    except Unsupported as error:
        if required:
            emitter.views[node] = emitter.stand_in(node)
        if required or refused:
            return str(error)
    return None
