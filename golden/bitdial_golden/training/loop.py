"""Fine-tunes a user's model on their data, and returns a `QuantizedModel`."""

import dataclasses
import hashlib
import itertools
import logging
import os
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from bitdial_spec.errors import BitdialError
from bitdial_spec.host.batches import BatchReader
from bitdial_spec.model import QuantizedModel

from ..data import import_graph
from ..frontend import Source
from ..graph import Graph
from . import checkpoints, feeding
from .comparison import Comparison, Measure, compare
from .held_out import HeldOut
from .losses import Criterion, Objective
from .processes import Processes
from .recipe import Recipe, check_count
from .start import sample_limit, take_samples
from .trainable import Trainable

logger = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 120
"""A checkpoint is written after each epoch, and also this often during one."""

FELL_BACK = (
    "the result is the post-training model. Train on more data, for longer or at a lower learning rate; "
    "fall_back=False (--no-fall-back) keeps the trained model"
)
KEPT = "the trained model is kept, as asked"


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    """The model, and the figures that `finetune` reports."""

    model: QuantizedModel
    trained: bool
    """False if the post-training model was the better one, and is returned in place of the trained one."""
    comparison: Comparison
    steps: int
    losses: dict[int, float]
    """Each bit width's mean loss in the last epoch. It is empty if a checkpoint had finished the run."""
    accuracy: dict[int, float]
    """Each trained bit width's accuracy on the validation data, if any, as PyTorch computes it."""
    qt_errors: dict[str, dict[int, int]]
    """The QT error (see `quantizers.qt_error`), by layer and bit width."""
    device: str
    rank: int
    """This process's rank under `torchrun`. Every process gets the same model."""


def finetune(
    source: Source | Graph,
    loader: object,
    *,
    epochs: int = 1,
    batch: int = 32,
    validation: object = None,
    criterion: Criterion | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    fall_back: bool = True,
    **options: Any,
) -> TrainingResult:
    """Trains on inputs with or without labels. `options` are the fields of `Recipe`.

    `loader` and `validation` take any form of data but a generator. Arrays and a `Dataset` are cut into
    batches of `batch` samples. If the `checkpoint` file exists, the run continues from it. PyTorch's random
    state is left as it was.

    The result is compared with the post-training model that it started from, on `validation` or else on
    samples that are held out. With `fall_back`, the better of the two is returned.
    """
    recipe, epochs, batch = Recipe.of(options), check_count("epochs", epochs), check_count("batch", batch)
    feeding.check_repeatable(loader)
    feeding.check_repeatable(validation)
    processes = Processes(device)
    if criterion is not None and not callable(criterion):
        raise BitdialError(f"criterion must be a function of results and labels, not {criterion!r:.60}")
    if not isinstance(checkpoint, str | os.PathLike | None):
        raise BitdialError(f"checkpoint must be a path, not {checkpoint!r:.60}")
    if not isinstance(fall_back, bool):
        raise BitdialError(f"fall_back must be True or False, not {fall_back!r}")
    gpus = [processes.device] if processes.device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
        run = _Run(source, loader, validation, criterion, recipe, epochs, batch, processes, checkpoint)
        losses = run.train()
        start, final = run.trainable.untrained(), run.trainable.settled()
        candidates = [final, *map(final.refitted, recipe.refitted_below)]
        for candidate in candidates:
            processes.align(candidate)
        comparisons: list[Comparison] = processes.first(run.compare(start, candidates))
        final, comparison = max(zip(candidates, comparisons, strict=True), key=lambda pair: pair[1].merit())
        objection = comparison.objection()
        trained = not (objection and fall_back)
        if objection and not processes.rank:
            logger.warning("%s; %s", objection, KEPT if trained else FELL_BACK)
        final, scores = (final, comparison.trained) if trained else (start, comparison.start)
        return TrainingResult(
            model=final.to_model(settle=False, imitated=recipe.imitates),
            trained=trained,
            comparison=comparison,
            steps=run.steps,
            losses=losses,
            accuracy={} if validation is None else scores,
            qt_errors=final.qt_errors(),
            device=str(processes.device),
            rank=processes.rank,
        )


class _Run:
    """One training run: the network, its optimizer, and the step that it has reached."""

    def __init__(
        self,
        source: Source | Graph,
        data: object,
        validation: object,
        criterion: Criterion | None,
        recipe: Recipe,
        epochs: int,
        batch: int,
        processes: Processes,
        path: str | os.PathLike[str] | None,
    ) -> None:
        feeding.start_epoch(data, recipe.seed, 0)
        reader = BatchReader(data, what="training data")
        graph = import_graph(source, reader)
        self._ports = graph.boundary.arguments
        loader = feeding.as_loader(data, reader, self._ports, batch, shuffle=True)
        if loader is not data:  # Statistics must come from shuffled samples, so start again from the loader.
            reader = BatchReader(loader, what="training data")
        batches = min(processes.gather(feeding.count_batches(loader)))
        self._criterion = criterion
        samples = take_samples(graph, reader)
        feeding.start_epoch(loader, recipe.seed, 0)
        offered = self._examples(loader) if validation is None else ()
        self._held_out: HeldOut = processes.first(HeldOut(offered, sample_limit(graph)))
        self._loader, self._recipe, self._processes, self._path = loader, recipe, processes, path
        self._batches, self.steps, self._step = batches, epochs * batches, 0
        # If every process's loader yields the same batches, each process takes a part of every batch.
        self._divide = len(set(processes.gather(hashlib.sha256(samples[0].tobytes()).digest()))) == 1
        options = dataclasses.asdict(recipe)
        self._plan = {"model": checkpoints.digest(graph), "epochs": epochs, "batches": batches} | options
        saved = processes.first(checkpoints.Checkpoint.read(path, self._plan) if path else None)
        samples = saved.samples if saved else processes.first(samples)
        by_name = {port.name: array for port, array in zip(self._ports, samples, strict=True)}
        self.trainable = Trainable(graph, by_name, **options)
        self.trainable.to(processes.device)
        if recipe.refitted_below:
            self.trainable.fix_pinned_layers()
        self._optimizer, self._objective = self.trainable.optimizer(), Objective(self.trainable, criterion)
        self._validation = None if validation is None else self._checked(validation, batch)
        if saved:
            saved.restore(self.trainable, self._optimizer)
            self._step = saved.step
            logger.info("Resuming from %s at step %d of %d", path, saved.step, self.steps)
        processes.align(self.trainable)

    def compare(self, start: Trainable, others: list[Trainable]) -> list[Comparison]:
        """Compares networks with the start, by the validation labels or else by what training aimed at."""
        if self._validation is not None:
            examples = feeding.examples(self._validation, self._ports)
            return compare(start, others, self._objective, examples, "accuracy")
        batches, recipe = self._held_out.batches(), self._recipe
        # Labels would mislead where the aim is to imitate: the source has usually learnt these samples.
        measure: Measure = (
            "likeness" if recipe.imitates or any(y is None for _, y in batches) else "label score"
        )
        return compare(start, others, self._objective, batches, measure)

    def train(self) -> dict[int, float]:
        """Takes the remaining steps. Returns each bit width's mean loss in the last epoch."""
        means: dict[int, float] = {}
        quiet = True if self._processes.rank else None  # With None, tqdm shows a bar only on a terminal.
        saved_at = time.monotonic()
        with tqdm(
            desc="training", total=self.steps, initial=self._step, disable=quiet, leave=False
        ) as progress:
            while self._step < self.steps:
                epoch, done = divmod(self._step, self._batches)
                feeding.start_epoch(self._loader, self._recipe.seed, epoch)
                totals: dict[int, float] = {}
                counts: Counter[int] = Counter()
                examples = feeding.exactly(self._batches, self._examples(self._loader))
                for example, learn in itertools.islice(self._held_out.leave_out(examples), done, None):
                    for width, loss in self._take_step(example, learn).items():
                        totals[width], counts[width] = totals.get(width, 0) + loss, counts[width] + 1
                    progress.update()
                    if time.monotonic() > saved_at + CHECKPOINT_SECONDS or self._step % self._batches == 0:
                        self._save()
                        saved_at = time.monotonic()
                means = {width: totals[width] / counts[width] for width in sorted(totals, reverse=True)}
                if not self._processes.rank:
                    progress.clear()
                    figures = ", ".join(f"{loss:.4f} at {width}" for width, loss in means.items())
                    logger.info(
                        "Epoch %d of %d: loss %s bits", epoch + 1, self.steps // self._batches, figures
                    )
        return means

    def _examples(self, loader: object) -> Iterator[feeding.Example]:
        return feeding.examples(loader, self._ports, all_labels=self._criterion is not None)

    def _checked(self, validation: object, batch: int) -> object:
        """Returns the validation data as a loader. It tries a batch, to find bad data before the training."""
        reader = BatchReader(validation, what="validation data")
        loader = feeding.as_loader(validation, reader, self._ports, batch, shuffle=False)
        feeding.count_batches(loader)
        start, examples = self.trainable.untrained(), feeding.examples(loader, self._ports)
        compare(start, [], self._objective, itertools.islice(examples, 1), "accuracy")
        return loader

    def _take_step(self, example: feeding.Example, learn: bool) -> dict[int, float]:
        """Trains on one batch. Returns the loss of each bit width that took part.

        Without `learn` the batch gives no gradient, but the step is taken, to keep up with other processes.
        """
        recipe, processes, weight = self._recipe, self._processes, 1.0
        if self._divide and processes.count > 1:
            example, weight = feeding.share(example, processes.rank, processes.count)
        widths, parts = recipe.widths_at(self._step, self.steps), []
        self._optimizer.zero_grad()
        for _, loss in self._objective(*example, widths):
            (loss * (learn * weight / len(widths))).backward()
            parts.append(loss.detach() * weight)
        losses, parameters = torch.stack(parts), list(self.trainable.parameters())
        processes.average([losses, *(each.grad for each in parameters if each.grad is not None)])
        norm = torch.nn.utils.clip_grad_norm_(parameters, recipe.max_gradient_norm, foreach=True)
        if not (norm + losses.sum()).isfinite():
            raise BitdialError(
                f"the loss or its gradient is NaN or infinite at step {self._step + 1}; "
                "check the criterion, or lower the learning rate"
            )
        for group in self._optimizer.param_groups:
            group["lr"] = recipe.rate_at(self._step, self.steps)
        self._optimizer.step()
        self._step += 1
        return dict(zip(widths, losses.tolist(), strict=True))

    def _save(self) -> None:
        if self._path and not self._processes.rank:
            checkpoints.save(self._path, self._plan, self._step, self.trainable, self._optimizer)
