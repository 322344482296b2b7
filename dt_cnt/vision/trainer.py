"""What the training loop needs for vision: batches, hints, the loss and accuracies."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dt_cnt.cnt.noise import Hint, hint_at, pure_noise, training_hint
from dt_cnt.cnt.norms import mixes_examples
from dt_cnt.cnt.targets import Classes, Labels
from dt_cnt.engine import plugins
from dt_cnt.engine.runner import Runner, micro_batches
from dt_cnt.engine.tracking import tracker
from dt_cnt.engine.trainer import Trainer
from dt_cnt.errors import UserError
from dt_cnt.models.fast.heap import keep_freed_memory
from dt_cnt.progress import Progress, say
from dt_cnt.runtime.distributed import world
from dt_cnt.runtime.seeds import Shuffle, derive, generator, seeded
from dt_cnt.vision import augment, clevr, optim
from dt_cnt.vision.model import Card, VisionModel
from dt_cnt.vision.settings import VisionSettings
from dt_cnt.vision.splits import TEST_CROP, Batches, Order, Resident, Split, Streamed

STATISTICS_EXAMPLES = 512
EVALUATION_BATCH = 100


def _spread(split: Split, count: int) -> Tensor:
    """Pick examples at random: even spacing would fall in step with a split's own order."""
    return torch.randperm(len(split), generator=generator("spread"))[:count].sort().values


class VisionTrainer(Trainer):
    def __init__(
        self,
        settings: VisionSettings,
        train: Split,
        test: Split,
        classes: tuple[str, ...],
        device: torch.device,
    ) -> None:
        self.settings, self.device = settings, device
        [sample] = train.batches([(_spread(train, STATISTICS_EXAMPLES), None)])
        if not sample.images.any():
            raise UserError(
                "The training images are all black. 16-bit ones are read with 65,535 as white: "
                "stretch them to that range, or save them with 8 bits."
            )
        self.about = Card.model_validate(
            {
                "dataset": settings.task,
                "model": settings.model,
                "parts": {k: plugins.fingerprint(name) for k, name in settings.plugins().items()},
                "cnt": settings.cnt,
                "compute": settings.train.compute,
                "classes": classes,
                "channels": sample.images.shape[1],
                "size": sample.images.shape[2],
                "crop": TEST_CROP if isinstance(train, Streamed) else 1.0,
                "mirror": settings.eval.mirror,
            }
        )
        with seeded(torch.device("cpu"), settings.train.seed, "init"):
            model = VisionModel(self.about, settings.plugins().get("model.name"))
        model.fit_inputs(sample.images)
        self.model: VisionModel = model.to(device)
        self.target = (Labels if train.labels.ndim == 2 else Classes)(self.about.outputs)
        self.loss = plugins.build_loss(settings.loss, self.about.spec) or self.target.loss
        own = plugins.build_optimiser(settings.optim, model)
        self.optimisers = {"model": own or optim.optimiser(model, settings.optim)}
        size, micro_batch = settings.train.batch_size, settings.train.micro_batch
        self.micro_batch = size if mixes_examples(model) else micro_batch or size
        self.runner = Runner(model, model, settings.train, device)
        self.share = world().share(size)
        self.updates = settings.train.steps or math.ceil(settings.train.epochs * len(train) / size)
        self.grad_clip = settings.optim.grad_clip
        self.guesses = self._question_only(train, test)
        self.train, self.test = train.to(device), test.to(device)
        if settings.train.fast and device.type == "cpu":
            keep_freed_memory()
        self._order = Shuffle(len(train), "examples")
        self._first_flips = (
            torch.rand(len(train), generator=generator(*self._key("flips", 0))) < 0.5
        )
        self._stream: tuple[int, Batches] | None = None  # and the update that it gives next

    def rate(self, update: int, phase: str) -> float:
        per_epoch = len(self.train) / self.settings.train.batch_size
        return optim.rate(update, self.updates, per_epoch, self.settings.optim)

    def _key(self, name: str, update: int) -> tuple[int | str, ...]:
        return self.settings.train.seed, name, update

    def _places(self) -> Tensor:
        """Return the places in the global batch that this process reads.

        Mixup blends each example with the one before, so a share needs that one too.
        """
        size, share = self.settings.train.batch_size, self.share
        neighbour = self.settings.data.mixup and share.stop - share.start < size
        return torch.arange(share.start - 1 if neighbour else share.start, share.stop) % size

    def _examples(self, update: int) -> Tensor:
        """Return the indices of the global batch."""
        return self._order.batch(update, self.settings.train.batch_size, self.settings.train.seed)

    def _flipped(self, update: int, draws: torch.Generator) -> Tensor:
        """Say which images of the global batch are mirrored.

        Alternating flips (Jordan 2024) show both views of every image in any two epochs in a row.
        """
        size = self.settings.train.batch_size
        if not self.settings.data.alternate_flips:
            return torch.rand(size, generator=draws) < 0.5
        epochs = (update * size + torch.arange(size)) // len(self.train)
        return self._first_flips[self._examples(update)] ^ (epochs % 2 == 1)

    def _batches(self, first: int) -> Batches:
        places = self._places()

        def ordered(update: int) -> Order:
            seed = derive(*self._key("crops", update))
            return self._examples(update)[places], [(seed, p) for p in listed]

        listed = places.tolist()
        return self.train.batches(map(ordered, range(first, self.updates)))

    def losses(self, update: int, phase: str) -> Iterator[dict[str, Tensor]]:
        """Every draw is made on the CPU for the global batch, whatever the device or processes."""
        data, size, share = self.settings.data, self.settings.train.batch_size, self.share
        stream = self._stream[1] if self._stream and self._stream[0] == update else None
        self._stream = update + 1, stream or self._batches(update)
        images, labels, questions = next(self._stream[1])
        targets = self.target.dense(labels)
        draws, hints = (generator(*self._key(name, update)) for name in ("augment", "hint"))
        long_enough = self.updates * size >= data.pad_min_epochs * len(self.train)
        if long_enough and isinstance(self.train, Resident):  # streamed images come cropped
            images = augment.shift(images, data.pad, draws, self._places(), size)
        if data.flip:
            images = augment.flip(images, self._flipped(update, draws)[self._places()])
        if data.mixup:
            rng = np.random.default_rng(derive(*self._key("mixup", update)))
            mixed = augment.mixup(images, targets, data.mixup, rng)
            images, targets = (part[share.start - share.stop :] for part in mixed)
        everyones = F.pad(targets, (0, 0, share.start, size - share.stop))
        hint = training_hint(everyones, self.settings.cnt, update / self.updates, hints)
        hint = hint and Hint(hint.t[share], hint.y[share])
        choices = 2 if isinstance(self.target, Labels) else self.target.size
        targets = augment.smooth(targets, data.label_smoothing, choices)
        for part in micro_batches(share, self.micro_batch):
            logits = self.runner(
                images[part],
                None if questions is None else questions[part],
                None if hint is None else Hint(hint.t[part], hint.y[part]),
            )
            yield {"loss": self.loss(logits.float(), targets[part]).sum() / size}

    def _predictions(
        self, indices: Tensor, levels: tuple[float, ...], stream_name: str
    ) -> tuple[np.ndarray, dict[float | None, np.ndarray]]:
        """Return labels, and predictions by the hint's level. None stands for pure noise."""
        cnt, stream, truth = self.settings.cnt, generator(stream_name), []
        predicted: dict[float | None, list[Tensor]] = {level: [] for level in (None, *levels)}
        with Progress("Testing", len(indices), "examples") as progress:
            orders = ((part, None) for part in indices.split(EVALUATION_BATCH))
            for images, labels, questions in self.test.batches(orders):
                for level, found in predicted.items():
                    hint = pure_noise((len(images), self.about.outputs), cnt.noise, stream)
                    if level is not None:
                        hint = hint_at(self.target.dense(labels).cpu(), hint.t * level, cnt, stream)
                    logits = self.model.predict(images, questions, hint)
                    found.append(self.target.choose(logits))
                truth.append(labels)
                progress.advance(len(images))
        by_level = {level: torch.cat(found).cpu().numpy() for level, found in predicted.items()}
        return torch.cat(truth).cpu().numpy(), by_level

    @staticmethod
    def _by_part(right: np.ndarray, test: Split, indices: Tensor) -> dict[str, float]:
        if right.ndim == 2:  # shapes: the equal-sides head is the score
            heads = {"accuracy": right[:, 1], "accuracy_sides": right[:, 0]}
        else:
            heads = {"accuracy": right}
        if isinstance(test, Resident) and test.questions is not None:
            types = clevr.question_types(test.questions.cpu()[indices].numpy())
            heads |= {f"accuracy_{name}": right[types == i] for i, name in enumerate(clevr.TYPES)}
        return {name: float(hits.mean()) for name, hits in heads.items() if len(hits)}

    def _question_only(self, train: Split, test: Split) -> dict[str, float]:
        if not (isinstance(train, Resident) and isinstance(test, Resident)):
            return {}
        if train.questions is None or test.questions is None:
            return {}
        guess = clevr.guess(train.questions.numpy(), train.labels.numpy(), test.questions.numpy())
        return self._by_part(guess == test.labels.numpy(), test, torch.arange(len(test)))

    def _levels(self) -> tuple[float, ...]:
        """Only a CNT network has ever seen a hint."""
        return self.settings.eval.levels if self.settings.cnt.hinted else ()

    def validate(self) -> dict[str, float]:
        """Score a sample of the test set, which gives the curves by noise level."""
        indices = _spread(self.test, self.settings.eval.examples)
        labels, predicted = self._predictions(indices, self._levels(), "test")
        unhinted = self._by_part(predicted.pop(None) == labels, self.test, indices)
        scores = {f"sample_{name}": value for name, value in unhinted.items()}
        for level, found in predicted.items():
            hinted = self._by_part(found == labels, self.test, indices)["accuracy"]
            scores[f"hinted_accuracy@{level:g}"] = hinted
        return scores

    def evaluate(self, update: int) -> tuple[dict[str, float], dict[str, Any]]:
        everything = torch.arange(len(self.test))
        labels, predicted = self._predictions(everything, (), "test")
        scores = self._by_part(predicted[None] == labels, self.test, everything)
        say(f"On {len(self.test):,} unseen examples, with no hint:")
        for name, value in scores.items():
            guess = f" (from the question alone: {self.guesses[name]:.1%})" if self.guesses else ""
            say(f"  {name.replace('_', ', ')}: {value:.2%}{guess}")
        rows = [(name, value, self.guesses.get(name)) for name, value in scores.items()]
        tracker.table(update, ("measure", "value", "question only"), rows)
        if self.settings.cnt.conditional:
            differ = self._predictions(everything, (), "second draw")[1][None] != predicted[None]
            scores["noise_sensitivity"] = float(differ.reshape(len(differ), -1).any(1).mean())
            say(f"  {scores['noise_sensitivity']:.2%} of the predictions change with the noise")
        report: dict[str, Any] = {"test_examples": len(self.test)}
        return scores, report | ({"question_only": self.guesses} if self.guesses else {})

    def card(self, update: int) -> dict[str, Any]:
        return self.about.model_dump(mode="json") | {"update": update}
