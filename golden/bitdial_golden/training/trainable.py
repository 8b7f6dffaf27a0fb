"""A whole network as a `torch.nn.Module` that runs at any bit width, and converts to a model for the core."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from bitdial_spec.errors import BitdialError
from bitdial_spec.host.batches import BatchReader
from bitdial_spec.layers import WIDTHS
from bitdial_spec.model import Bits, QuantizedModel

from ..data import import_graph
from ..frontend import Source
from ..graph import Conv, Finish, Graph, QParams, floating, sources
from ..metrics.measuring import with_agreement
from ..metrics.sensitivity import with_sensitivity
from ..ptq.assembly import assemble
from ..ptq.masks import Masks
from ..ptq.qparams import Argument, Range, Site, choose_qparams, int32_tensors, limit_argument
from ..ptq.quantize import SENSITIVITY_SHARE
from ..ptq.weights import Weights, pinned_layers
from .convolution import ChannelStatistics, TrainableConv
from .postprocess import postprocess
from .quantizers import Latent, qt_error
from .recipe import Recipe
from .refitting import refitted_weights
from .start import Start, statistics_limit, take_samples

Convolve = Callable[[Conv, Tensor], Tensor]


class Trainable(nn.Module):
    """`trainable(x, bits)` returns what the source model does, computed with truncated weights.

    It starts as what `quantize` makes of the source for the same `bits`. The source is not changed. `options`
    are the fields of `Recipe`.
    """

    ranges: Tensor
    """The lowest and the highest value that each activation has taken lately, with a row for each site."""

    def __init__(self, source: Source | Graph, calibration: object, **options: Any) -> None:
        super().__init__()
        self.recipe = recipe = Recipe.of(options)
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            if calibration is None:
                raise BitdialError("training needs data; give some typical inputs")
            reader = BatchReader(calibration, what="calibration data")
            source = import_graph(source, reader)
            self.samples = take_samples(source, reader)
            if not source.convs:
                raise BitdialError("the model has no layer with weights on the core, so nothing to train")
            self._start = start = Start.of(source, self.samples, recipe.bits)
            self.graph, self._pinned = start.graph, pinned_layers(start.graph)
            self._masks = Masks(start.graph)
            self._sites = {site: index for index, site in enumerate(start.extents)}
            self.register_buffer("ranges", torch.tensor(list(start.extents.values()), dtype=torch.float32))
            self._build(start.weights)
            inputs = self._statistics_inputs()
            for width in recipe.bits:
                self._run(inputs, functools.partial(self._take_statistics, width))
            self._first_state = {name: x.clone() for name, x in self.state_dict().items()}

    def forward(self, x: object, bits: Bits = 8) -> Tensor | tuple[Tensor, ...]:
        results = postprocess(self.graph.boundary, self.tensors(self.inputs(x), bits))
        return results[0] if len(results) == 1 else results

    def inputs(self, x: object) -> dict[str, Tensor]:
        """Checks the user's `x`, and lays it out as the graph's input tensors, on this module's device."""
        return {name: x.to(self.ranges.device) for name, x in floating.input_tensors(self.graph, x).items()}

    def tensors(
        self,
        inputs: Mapping[str, Tensor],
        bits: Bits,
        keep: Collection[str] = (),
        taught: Mapping[str, ChannelStatistics] | None = None,
    ) -> dict[str, Tensor]:
        """Returns the graph's outputs and the tensors in `keep`. After `eval()` they are rounded.

        `taught` is what `float_tensors` has returned for the same inputs.
        """
        widths = self._start.model.widths(bits)
        if untrained := set(widths.values()) - set(self.recipe.bits):
            raise BitdialError(
                f"this network is trained for {self.recipe.bits} bits; {untrained.pop()} needs `to_model()`"
            )
        qparams = self._qparams() if self.recipe.round_activations or not self.training else None

        def convolve(conv: Conv, x: Tensor) -> Tensor:
            return self._convs[conv.name](x, widths[conv.name], taught.get(conv.name) if taught else None)

        return self._run(inputs, convolve, keep, qparams, self.training)

    @torch.no_grad()
    def float_tensors(
        self, inputs: Mapping[str, Tensor], keep: Collection[str] = ()
    ) -> tuple[dict[str, Tensor], dict[str, ChannelStatistics]]:
        """Returns the float graph's outputs and `keep`, and the statistics of its layers on this batch."""
        statistics = {}

        def convolve(conv: Conv, x: Tensor) -> Tensor:
            layer = self._convs[conv.name]
            sums = layer.float_sums(x)
            if layer.follows(x):
                statistics[conv.name] = ChannelStatistics.of(sums)
            return sums

        return self._run(inputs, convolve, keep, tables=False), statistics

    def optimizer(self) -> torch.optim.AdamW:
        """Returns an AdamW that decays only the weights, and calls `update_ranges` after each step."""
        weights = [module.weights for module in self.modules() if isinstance(module, Latent)]
        others = [each for conv in self._convs.values() for each in conv.parameters(recurse=False)]
        groups: list[dict[str, Any]] = [{"params": weights}, {"params": others, "weight_decay": 0.0}]
        rate = self.recipe.rate_at(50, 1000)  # Just after the warm-up of a long run, so nearly the peak.
        optimizer = torch.optim.AdamW(groups, rate, weight_decay=self.recipe.weight_decay, fused=True)
        optimizer.register_step_post_hook(lambda *_: self.update_ranges())
        return optimizer

    def fix_pinned_layers(self) -> None:
        """Stops training the layers that stay at 8 bits, unless there are no others.

        They serve every width, so whatever they learnt for a narrow one would disturb the wide ones.
        """
        free = [conv for name, conv in self._convs.items() if name not in self._pinned]
        if free:
            self.requires_grad_(False)
            nn.ModuleList(free).requires_grad_(True)

    def update_ranges(self) -> None:
        """Moves each channel's range towards its weights. Call it after each step of another optimizer."""
        for module in self.modules():
            if isinstance(module, Latent):
                module.update_range()

    @torch.no_grad()
    def qt_errors(self) -> dict[str, dict[int, int]]:
        """Returns the QT error (see `quantizers.qt_error`), by layer and bit width."""
        return {
            name: {n: qt_error(conv.latent.normalized(), n, self.recipe.quantizer) for n in WIDTHS}
            for name, conv in self._convs.items()
        }

    def settled(self) -> Self:
        """Returns a copy for evaluation, with the statistics of all eight bit widths measured again.

        That is needed because running averages lag behind codes that keep changing. A width that was not
        trained takes the nearest trained width's mean and deviation in each channel.
        """
        if self._is_untrained():
            return self.untrained()
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            twin = self._copy()
            for width in sorted(WIDTHS, key=lambda n: (n not in self.recipe.bits, -n)):
                twin._measure(width)
        return twin

    def untrained(self) -> Self:
        """Returns a copy for evaluation of the network as it was before the first step."""
        with torch.inference_mode(False):
            twin = self._copy()
            twin.load_state_dict(self._first_state)
        return twin

    def refitted(self, kept: int) -> Self:
        """Returns a copy of a settled network, whose wider widths are rounded again to follow the source.

        Up to `kept` bits, it computes the same as before.
        """
        if not 0 < kept < 8:
            raise BitdialError(f"from 1 to 7 bits can be kept, not {kept!r}")
        if self._is_untrained():
            return self.untrained()
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            twin, qparams = self._copy().cpu(), choose_qparams(self.graph, self._ranges())
            twin._build(refitted_weights(self._start, self._weights(), qparams, self.samples, kept))
            return twin.to(self.ranges.device).eval()

    def to_model(self, *, settle: bool = True, imitated: bool = False) -> QuantizedModel:
        """Returns the model for the core, with the same measurements that `quantize` records.

        Training can go on afterwards. `settle=False` is for a network that `settled` has returned.

        Agreement is with the source if that was `imitated`. Otherwise the network may have learnt something
        new, so its own 8-bit weights in float take the source's place.
        """
        if not all(parameter.isfinite().all() for parameter in self.parameters()):
            raise BitdialError("training has left NaN or infinity in the weights; lower the learning rate")
        start, untrained = self._start, self._is_untrained()
        model, graph, weights = start.model, start.graph, start.weights
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            if not untrained:
                final = self.settled() if settle else self
                weights = final._weights()
                model = assemble(graph, weights, final._ranges(), prepared=self.recipe.bits)
                # Sensitivity is measured against the trained 8-bit weights, and not against the source's.
                graph = _with_weights(graph, weights)
            if imitated or untrained:
                model = with_agreement(start.equalized(model), start.source, start.kept)
            else:
                model = start.equalized(with_agreement(model, graph, start.kept))
            few = tuple(x[: max(8, len(x) // SENSITIVITY_SHARE)] for x in start.kept)
            return with_sensitivity(model, graph, weights, few)

    def _build(self, weights: Mapping[str, Weights]) -> None:
        """Creates the layers, on the CPU, so that they compute what these weights do at every bit width."""
        recipe, normalized = self.recipe, {conv.name for conv in self._start.source.convs if conv.norm}
        latents: dict[int, Latent] = {}
        self._convs: dict[str, TrainableConv] = {}

        def build(conv: Conv, x: Tensor) -> Tensor:
            shape, codes = self.graph.shapes[conv.target], weights[conv.name].codes
            sums = conv.convolve(x, shape, conv.weights, conv.bias)
            # Pinned layers and linear layers that had no BatchNorm keep fixed statistics. A pinned
            # layer's one table serves every bit width, so it could not follow each width's batches.
            live = conv.name not in self._pinned and (conv.name in normalized or shape[0] * shape[1] > 1)
            if id(codes) not in latents:  # Layers that share weights share one array of codes.
                latents[id(codes)] = Latent(codes, recipe)
            self._convs[conv.name] = TrainableConv(
                conv, shape, latents[id(codes)], weights[conv.name], sums, live and recipe.batch_norm
            )
            return sums

        self._run(self._statistics_inputs(), build, tables=False)
        self.convs = nn.ModuleList(self._convs.values())

    def _weights(self) -> dict[str, Weights]:
        """Returns the codes and tables by layer name. Layers that share weights get one array of codes."""
        codes = {module: module.codes() for module in self.modules() if isinstance(module, Latent)}
        return {
            name: dataclasses.replace(conv.weights(), codes=codes[conv.latent])
            for name, conv in self._convs.items()
        }

    def _is_untrained(self) -> bool:
        return all(torch.equal(x.cpu(), self._first_state[name]) for name, x in self.named_parameters())

    def _copy(self) -> Self:
        """Returns a copy in evaluation mode, which shares what training does not change."""
        fixed = self._start, self.graph, self.samples, self._first_state, *self.graph.layers
        return copy.deepcopy(self, {id(each): each for each in fixed}).eval()

    def _statistics_inputs(self) -> dict[str, Tensor]:
        return self.inputs(tuple(x[: statistics_limit(self.graph)] for x in self.samples))

    def _take_statistics(self, width: int, conv: Conv, x: Tensor) -> Tensor:
        """Gives a layer's BatchNorm the true statistics at a bit width, without changing what it computes."""
        layer = self._convs[conv.name]
        if conv.name in self._pinned and width != 8:
            return layer(x, 8)
        return layer.measure(x, width, keep_output=True)

    def _measure(self, width: int) -> None:
        """Measures a bit width's statistics layer by layer, so that each corrects the errors before it."""
        trained = self.recipe.bits
        nearest = min(trained, key=lambda n: abs(n - width))

        def measure(conv: Conv, x: Tensor) -> Tensor:
            layer = self._convs[conv.name]
            if conv.name not in self._pinned:
                layer.borrow(width, nearest)
                return layer.measure(x, width, width in trained and not layer.followed[width - 1])
            sums = self._take_statistics(width, conv, x)
            if width == 8:
                for narrower in WIDTHS[:-1]:
                    layer.borrow(narrower, 8)
                    layer.measure(x, narrower)
            return sums

        if width == 8 or len(self._pinned) < len(self._convs):
            self._run(self._statistics_inputs(), measure, observe=width in trained)

    def _run(
        self,
        inputs: Mapping[str, Tensor],
        convolve: Convolve,
        keep: Collection[str] = (),
        qparams: Mapping[Site, QParams] | None = None,
        observe: bool = False,
        *,
        tables: bool = True,
    ) -> dict[str, Tensor]:
        """Runs the graph, with `convolve` in place of each Conv. Returns the outputs and `keep`.

        Activations are rounded with `qparams`, or else only where the source model rounds them. With
        `observe`, their ranges are updated. With `tables`, a function with classes is cut off where they end.
        """
        graph, first = self.graph, next(iter(inputs.values()))
        rounding: Mapping[Any, QParams] = graph.qparams if qparams is None else qparams
        seen: dict[int, tuple[Tensor, Tensor]] = {}

        def rounded(site: Site, x: Tensor) -> Tensor:
            if observe and len(x):
                covered = self._masks.significant(site, x.detach())
                seen[self._sites[site]] = covered.amin(), covered.amax()
            return floating.snap(x, rounding.get(site))

        constants = {name: x.to(first).expand(len(first), -1, -1, -1) for name, x in graph.constants.items()}
        values = {name: rounded(name, x) for name, x in {**inputs, **constants}.items()}
        wanted = {*keep, *(port.tensor for port in graph.boundary.outputs)}
        last_reader = {name: layer for layer in graph.layers for name in sources(layer)}
        for layer in graph.layers:
            if isinstance(layer, Conv):
                value = convolve(layer, values[layer.source])
            else:
                value = layer.compute(values, graph.shapes[layer.target])
            value = _clamped(layer.finish, value, values)
            if layer.finish.function:
                value = rounded(Argument(layer.target), value)
                if layer.finish.classes and tables:  # Unlike other ranges, these cannot widen.
                    value = limit_argument(layer, {}, value, rounded=qparams is not None)
                value = floating.activate(layer.finish, value)
            values[layer.target] = rounded(layer.target, value)
            for name in set(sources(layer)) - wanted:
                if last_reader[name] is layer:
                    del values[name]
        if seen:
            self._track_ranges(
                torch.stack([end for index in sorted(seen) for end in seen[index]]).view(-1, 2)
            )
        return {name: values[name] for name in wanted}

    def _track_ranges(self, ends: Tensor) -> None:
        """Updates the activations' ranges from one batch's extremes.

        A range widens at once, since it must cover every bit width and batch. It narrows as a moving average.
        """
        ends = torch.where(ends.isfinite(), ends.float(), self.ranges)
        low, high = self.ranges.lerp(ends, self.recipe.range_momentum).unbind(1)
        self.ranges.copy_(torch.stack([low.minimum(ends[:, 0]), high.maximum(ends[:, 1])], 1))

    def _ranges(self) -> dict[Site, Range]:
        """Returns the start's ranges, each widened by as much as its values now reach beyond float's."""
        ranges = {}
        for (site, before), now in zip(self._start.extents.items(), self.ranges.tolist(), strict=True):
            low, high = self._start.ranges[site]
            ranges[site] = low + min(now[0] - before[0], 0), high + max(now[1] - before[1], 0)
        return ranges

    def _qparams(self) -> dict[Site, QParams]:
        """Returns the quantization parameters of every site but the int32 outputs, which are not rounded."""
        int32_outputs, chosen = int32_tensors(self.graph), choose_qparams(self.graph, self._ranges())
        return {site: qparams for site, qparams in chosen.items() if site not in int32_outputs}


def _with_weights(graph: Graph, weights: Mapping[str, Weights]) -> Graph:
    """Returns the graph with the real weights that these stand for at 8 bits."""
    layers = list(graph.layers)
    for index, layer in enumerate(layers):
        if isinstance(layer, Conv):
            kernel, bias = map(torch.from_numpy, weights[layer.name].real(8))
            layers[index] = dataclasses.replace(layer, weights=kernel, bias=bias)
    return dataclasses.replace(graph, layers=tuple(layers))


def _clamped(finish: Finish, total: Tensor, values: Mapping[str, Tensor]) -> Tensor:
    """Does what `floating.clamped` does. The gradient of `hardtanh` takes one pass, and `clamp`'s four."""
    total = floating.clamped(Finish(residual=finish.residual), total, values)
    if (finish.low, finish.high) == (0, math.inf):
        return total.relu()
    unbounded = (finish.low, finish.high) == (-math.inf, math.inf)
    return total if unbounded else nn.functional.hardtanh(total, finish.low, finish.high)
