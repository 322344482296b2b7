"""The vision trainer, which gives the training loop its batches, hints, loss and accuracies."""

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
from dt_cnt.vision.model import ModelCard, VisionModel
from dt_cnt.vision.settings import VisionSettings
from dt_cnt.vision.splits import TEST_CROP, Batches, BatchRequest, Resident, Split, Streamed

STATISTICS_EXAMPLES = 512  # the inputs' mean, std and whitening are measured on this many images
EVALUATION_BATCH = 100


def _random_sample(split: Split, count: int) -> Tensor:
    """Pick the same random examples in every run. Even spacing could follow a pattern in them."""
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
        [sample] = train.batches([(_random_sample(train, STATISTICS_EXAMPLES), None)])
        if not sample.images.any():
            raise UserError(
                "The training images are all black. 16-bit ones are read with 65,535 as white: "
                "stretch them to that range, or save them with 8 bits."
            )
        self.about = ModelCard(
            dataset=settings.task,
            model=settings.model,
            parts={key: plugins.fingerprint(name) for key, name in settings.plugins().items()},
            cnt=settings.cnt,
            compute=settings.train.compute,
            classes=classes,
            channels=sample.images.shape[1],  # type: ignore[arg-type]
            size=sample.images.shape[2],
            crop=TEST_CROP if isinstance(train, Streamed) else 1.0,
            mirror=settings.eval.mirror,
        )
        with seeded(torch.device("cpu"), settings.train.seed, "init"):
            model = VisionModel(self.about, settings.plugins().get("model.name"))
        model.fit_inputs(sample.images)
        self.model: VisionModel = model.to(device)
        self.target = (Labels if train.labels.ndim == 2 else Classes)(self.about.outputs)
        self.loss = plugins.build_loss(settings.loss, self.about.spec) or self.target.loss
        plugin_optimiser = plugins.build_optimiser(settings.optim, model)
        self.optimisers = {"model": plugin_optimiser or optim.optimiser(model, settings.optim)}
        size, micro_batch = settings.train.batch_size, settings.train.micro_batch
        self.micro_batch = size if mixes_examples(model) else micro_batch or size
        self.runner = Runner(model, model, settings.train, device)
        self.share = world().share(size)  # the slice of the global batch that this process takes
        self.updates = settings.train.steps or math.ceil(settings.train.epochs * len(train) / size)
        self.grad_clip = settings.optim.grad_clip
        self.question_only = self._question_only_accuracies(train, test)
        self.train, self.test = train.to(device), test.to(device)
        if settings.train.fast and device.type == "cpu":
            keep_freed_memory()
        self._order = Shuffle(len(train), "examples")
        flip_draws = torch.rand(len(train), generator=generator(*self._seed_key("flips", 0)))
        self._flipped_in_first_epoch = flip_draws < 0.5
        self._stream: tuple[int, Batches] | None = None  # the next update, and the batches from it

    def rate(self, update: int, phase: str) -> float:
        per_epoch = len(self.train) / self.settings.train.batch_size
        return optim.rate(update, self.updates, per_epoch, self.settings.optim)

    def _seed_key(self, name: str, update: int) -> tuple[int | str, ...]:
        return self.settings.train.seed, name, update

    def _places(self) -> Tensor:
        """Return the places in the global batch that this process reads.

        Mixup blends each example with the one before it, so it also reads the one before its slice.
        """
        size, share = self.settings.train.batch_size, self.share
        neighbour = self.settings.data.mixup and share.stop - share.start < size
        return torch.arange(share.start - 1 if neighbour else share.start, share.stop) % size

    def _batch_indices(self, update: int) -> Tensor:
        """Return the training examples in the global batch, which all processes share out."""
        return self._order.batch(update, self.settings.train.batch_size, self.settings.train.seed)

    def _flipped(self, update: int, draws: torch.Generator) -> Tensor:
        """Return a mask of the images in the global batch that are mirrored.

        Alternating flips (Jordan 2024) show both views of every image in any two epochs in a row.
        """
        size = self.settings.train.batch_size
        if not self.settings.data.alternate_flips:
            return torch.rand(size, generator=draws) < 0.5
        epochs = (update * size + torch.arange(size)) // len(self.train)
        return self._flipped_in_first_epoch[self._batch_indices(update)] ^ (epochs % 2 == 1)

    def _requests(self, first_update: int) -> Iterator[BatchRequest]:
        places = self._places()
        for update in range(first_update, self.updates):
            seed = derive(*self._seed_key("crops", update))
            yield self._batch_indices(update)[places], [(seed, place) for place in places.tolist()]

    def _augmented_batch(self, update: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return this process's images, dense targets and questions for an update."""
        data, size, share = self.settings.data, self.settings.train.batch_size, self.share
        stream = self._stream[1] if self._stream and self._stream[0] == update else None
        self._stream = update + 1, stream or self.train.batches(self._requests(update))
        images, labels, questions = next(self._stream[1])
        targets, draws = self.target.dense(labels), generator(*self._seed_key("augment", update))
        long_enough = self.updates * size >= data.pad_min_epochs * len(self.train)
        if long_enough and isinstance(self.train, Resident):  # streamed images come cropped
            images = augment.shift(images, data.pad, draws, self._places(), size)
        if data.flip:
            images = augment.flip(images, self._flipped(update, draws)[self._places()])
        if data.mixup:
            rng = np.random.default_rng(derive(*self._seed_key("mixup", update)))
            mixed = augment.mixup(images, targets, data.mixup, rng)
            images, targets = (tensor[share.start - share.stop :] for tensor in mixed)
        return images, targets, questions

    def losses(self, update: int, phase: str) -> Iterator[dict[str, Tensor]]:
        size, share = self.settings.train.batch_size, self.share
        images, targets, questions = self._augmented_batch(update)
        # Noise is drawn on the CPU for the global batch, so the number of processes and the device
        # change no draw. The other processes' targets are padded with zeros.
        global_targets = F.pad(targets, (0, 0, share.start, size - share.stop))
        draws = generator(*self._seed_key("hint", update))
        hint = training_hint(global_targets, self.settings.cnt, update / self.updates, draws)
        hint = hint and Hint(hint.t[share], hint.y[share])
        choices = 2 if isinstance(self.target, Labels) else self.target.size
        targets = augment.smooth(targets, self.settings.data.label_smoothing, choices)
        for rows in micro_batches(share, self.micro_batch):
            question = None if questions is None else questions[rows]
            logits = self.runner(images[rows], question, hint and Hint(hint.t[rows], hint.y[rows]))
            yield {"loss": self.loss(logits.float(), targets[rows]).sum() / size}

    def _predictions(
        self, indices: Tensor, levels: tuple[float, ...], stream_name: str
    ) -> tuple[np.ndarray, dict[float | None, np.ndarray]]:
        """Return the test labels, and the predictions at each noise level. None is pure noise."""
        cnt, stream, all_labels = self.settings.cnt, generator(stream_name), []
        predicted: dict[float | None, list[Tensor]] = {level: [] for level in (None, *levels)}
        with Progress("Testing", len(indices), "examples") as progress:
            requests = ((part, None) for part in indices.split(EVALUATION_BATCH))
            for images, labels, questions in self.test.batches(requests):
                for level, classes in predicted.items():
                    hint = pure_noise((len(images), self.about.outputs), cnt.noise, stream)
                    if level is not None:
                        hint = hint_at(self.target.dense(labels).cpu(), hint.t * level, cnt, stream)
                    logits = self.model.predict(images, questions, hint)
                    classes.append(self.target.choose(logits))
                all_labels.append(labels)
                progress.advance(len(images))
        by_level = {level: torch.cat(classes).cpu().numpy() for level, classes in predicted.items()}
        return torch.cat(all_labels).cpu().numpy(), by_level

    @staticmethod
    def _accuracies(correct: np.ndarray, test: Split, indices: Tensor) -> dict[str, float]:
        if correct.ndim == 2:  # shapes has two labels, and its score is that of "equal sides"
            by_name = {"accuracy": correct[:, 1], "accuracy_sides": correct[:, 0]}
        else:
            by_name = {"accuracy": correct}
        if isinstance(test, Resident) and test.questions is not None:
            types = clevr.question_types(test.questions.cpu()[indices].numpy())
            by_name |= {
                f"accuracy_{name}": correct[types == i] for i, name in enumerate(clevr.TYPES)
            }
        return {name: float(hits.mean()) for name, hits in by_name.items() if len(hits)}

    def _question_only_accuracies(self, train: Split, test: Split) -> dict[str, float]:
        """Score a guess that sees no image, as a yardstick for Sort-of-CLEVR."""
        if not (isinstance(train, Resident) and isinstance(test, Resident)):
            return {}
        if train.questions is None or test.questions is None:
            return {}
        guess = clevr.guess(train.questions.numpy(), train.labels.numpy(), test.questions.numpy())
        return self._accuracies(guess == test.labels.numpy(), test, torch.arange(len(test)))

    def validate(self) -> dict[str, float]:
        """Score a sample of the test set: with pure noise and, for CNT, with hints."""
        levels = self.settings.eval.levels if self.settings.cnt.hinted else ()
        indices = _random_sample(self.test, self.settings.eval.examples)
        labels, predicted = self._predictions(indices, levels, "test")
        unhinted = self._accuracies(predicted.pop(None) == labels, self.test, indices)
        scores = {f"sample_{name}": value for name, value in unhinted.items()}
        for level, classes in predicted.items():
            hinted = self._accuracies(classes == labels, self.test, indices)["accuracy"]
            scores[f"hinted_accuracy@{level:g}"] = hinted
        return scores

    def evaluate(self, update: int) -> tuple[dict[str, float], dict[str, Any]]:
        everything = torch.arange(len(self.test))
        labels, predicted = self._predictions(everything, (), "test")
        scores = self._accuracies(predicted[None] == labels, self.test, everything)
        say(f"On {len(self.test):,} unseen examples, with no hint:")
        rows = [(name, value, self.question_only.get(name)) for name, value in scores.items()]
        for name, value, guessed in rows:
            yardstick = "" if guessed is None else f" (from the question alone: {guessed:.1%})"
            say(f"  {name.replace('_', ', ')}: {value:.2%}{yardstick}")
        tracker.table(update, ("measure", "value", "question only"), rows)
        if self.settings.cnt.conditional:
            differ = self._predictions(everything, (), "second draw")[1][None] != predicted[None]
            scores["noise_sensitivity"] = float(differ.reshape(len(differ), -1).any(1).mean())
            say(f"  {scores['noise_sensitivity']:.2%} of the predictions change with the noise")
        question_only = {"question_only": self.question_only} if self.question_only else {}
        return scores, {"test_examples": len(self.test), **question_only}

    def card(self, update: int) -> dict[str, Any]:
        return self.about.model_dump(mode="json") | {"update": update}
