"""The trainer for offline RL. It feeds batches and hints to an algorithm, for the training loop."""

import copy
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dt_cnt.agent import Agent, build_model, read_model
from dt_cnt.algos import contract, leaks
from dt_cnt.algos.registry import algorithm_class
from dt_cnt.cnt.noise import Hint
from dt_cnt.cnt.norms import mixes_examples
from dt_cnt.data.store import Store
from dt_cnt.engine import plugins
from dt_cnt.engine.runner import Runner, micro_batches
from dt_cnt.engine.trainer import Trainer, evaluating
from dt_cnt.envs.spec import EnvSpec
from dt_cnt.errors import UserError
from dt_cnt.evaluation import scoring
from dt_cnt.models.fast.heap import keep_freed_memory
from dt_cnt.progress import say
from dt_cnt.runs import Run, score_name
from dt_cnt.runtime.devices import choose_device
from dt_cnt.runtime.distributed import world
from dt_cnt.runtime.seeds import seeded
from dt_cnt.settings.rl import RlSettings
from dt_cnt.training.batch_loader import BatchLoader
from dt_cnt.training.optim import cosine_rate, optimiser_for
from dt_cnt.training.preparation import prepare
from dt_cnt.training.score_curve import cheap_interval
from dt_cnt.training.validation import Validator

CPU_MICRO_BATCH_STEPS = 960  # Atari steps in a micro-batch on a CPU, which bounds the memory
SAMPLED_STEPS = 50_000  # the sample from which a new model takes its input statistics


def _derived_before(run: Run) -> dict[str, Any]:
    """Return the settings that a resumed run derived at its start. Another CPU might differ."""
    with suppress(UserError):
        return read_model(run.model)[1].algorithm if run.model.exists() else {}
    return {}


class RlTrainer(Trainer):
    def __init__(
        self,
        settings: RlSettings,
        store: Store,
        environment: EnvSpec,
        run: Run,
        device: torch.device,
        model: nn.Module | None = None,  # a user's module, in place of the algorithm's own
        env: str | None = None,  # --env, if this command gave it
        inherited: dict[str, Any] | None = None,  # the --init-from model's action and state scaling
    ) -> None:
        self.settings, self.store, self.run = settings, store, run
        self.device, self.env = device, env
        train, plugin_names = settings.train, settings.plugins()

        # The data: training and held-out episodes, their means and stds, and the model's metadata.
        card, self.windows, held_out, moments = prepare(
            settings, store, environment, model is not None, inherited or {}, _derived_before(run)
        )

        # The algorithm that --policy names, and its model. For `dt`, both are in algos/dt.py.
        make_algorithm = partial(card.make_algorithm, plugin_names.get("model.policy"))
        loss = plugins.build_loss(settings.loss, make_algorithm().spec)
        self.algorithm = make_algorithm(plugin_names.get("model.encoder"), moments, loss)
        self.spec = self.algorithm.spec
        with seeded(torch.device("cpu"), train.seed, "init"):
            if model is None:
                model = build_model(self.algorithm, plugin_names.get("model.name"))
            self.algorithm.prepare(model, self.windows, held_out)
        self.model = model.to(device)
        self.agent = Agent(card, self.algorithm, self.model, device)

        if settings.model.keypoints and train.fast and device.type == "cpu":  # large activations
            keep_freed_memory()

        # The length of the run, and its batches.
        fewest, most = self.algorithm.update_range
        by_epochs = math.ceil(train.epochs * len(self.windows) / train.batch_size)
        self.updates = train.steps or min(max(by_epochs, fewest), most)
        self.grad_clip = settings.optim.grad_clip
        self.evaluate_every = card.eval.every or cheap_interval(card, self.updates, train.log_every)
        share = world().share(train.batch_size)
        self.loader = BatchLoader(self.windows, settings, self.spec, share, device, self.updates)
        self.micro_batch = self._micro_batch_size()
        self._slices = micro_batches(share, self.micro_batch)
        self.validator = Validator(self.agent, self.loader, held_out, self.micro_batch)
        if settings.eval.episodes and environment.why_unavailable:
            say(f"{environment.why_unavailable}, so the model will be saved but not evaluated.")
        self.algorithm.fit(self.model, self.loader.sample(SAMPLED_STEPS, self.micro_batch))
        if not self.agent.built_in:
            self._check_plugin_model()

        # The optimisers.
        trained = self.algorithm.optimisers(self.model)
        contract.check_optimisers(trained)
        self.optimisers = {name: optimiser_for(trained[name], settings.optim) for name in trained}
        if train.cuda_graphs and len(trained) > 1:
            raise UserError("train.cuda_graphs needs an algorithm with one optimiser.")
        self._loss_names: list[str] = []  # those of the last phase that ran
        self.runner = Runner(self._summed_losses, self.model, train, device)
        if ":" in settings.model.policy:
            self._check_plugin_gradients()

    def losses(self, update: int, phase: str) -> Iterator[dict[str, Tensor]]:
        """Yield each micro-batch's share of the mean loss over the batch's unpadded steps."""
        for batch, hint, unpadded_steps in self.loader.micro_batches(update, self._slices):
            means = self.runner(phase, batch, hint) / unpadded_steps  # runs `_summed_losses`
            yield dict(zip(self._loss_names, means, strict=True))

    def _summed_losses(self, phase: str, batch: Any, hint: Hint | None) -> Tensor:
        losses = self.algorithm.losses(phase, self.model, batch, hint)  # see Dt in algos/dt.py
        contract.check_losses(losses, batch.mask.shape)
        self._loss_names = list(losses)
        return torch.stack(list(losses.values())).where(batch.mask, 0).sum((1, 2))

    def phases(self, update: int) -> Iterable[str]:
        phases = self.algorithm.phases(update) or self.optimisers
        contract.check_phases(phases, self.optimisers)
        return phases

    def rate(self, update: int, phase: str) -> float:
        targets = self.settings.train.batch_size * self.settings.model.context
        scheduled = cosine_rate(update, self.updates, targets, self.settings.optim)
        return scheduled * self.algorithm.rate(phase, update / self.updates)

    def after_update(self, update: int) -> None:
        self.algorithm.after_update(self.model, update)

    def validate(self) -> dict[str, float]:
        return self.validator.figures()

    def card(self, update: int) -> dict[str, Any]:
        return self.agent.card.model_dump(mode="json") | {"update": update}

    def evaluate(self, update: int) -> tuple[dict[str, float], dict[str, Any]]:
        """Score the agent in rollouts. Without an environment, estimate its score from the logs."""
        s, agent, figures = self.settings.eval, self.agent, {}
        if self.spec.cnt.conditional:
            figures["noise_sensitivity"] = self.validator.noise_sensitivity()
        agent = replace(agent, card=agent.card.model_copy(update={"update": update}))
        if not s.episodes or agent.card.environment.why_unavailable:
            if self.algorithm.reports_action_error:
                figures |= self._action_errors()
            if s.episodes and agent.card.task == "gym":
                from dt_cnt.evaluation.estimation.command import during_training

                if found := during_training(agent, self.run, self.store):
                    figures |= {} if found[0]["declined"] else {"estimate": found[0]["estimate"]}
                    return figures, {"estimates": found}
            return figures, {}
        if s.device and (device := choose_device(s.device)) != self.device:
            agent = replace(agent, model=copy.deepcopy(self.model).to(device), device=device)
        report = scoring.during_training(agent, self.run, self.env)
        scores = {score_name(row["target_return"]): row["mean"] for row in report["targets"]}
        return scores | figures, report

    def _micro_batch_size(self) -> int:
        train, is_atari = self.settings.train, self.spec.spaces.stack > 1
        if mixes_examples(self.model):  # splitting a batch would change BatchNorm's statistics
            return train.batch_size
        fitting = max(CPU_MICRO_BATCH_STEPS // self.settings.model.context, 1)
        default = fitting if is_atari and self.device.type == "cpu" else train.batch_size
        return train.micro_batch or default

    def _check_plugin_model(self) -> None:
        """Run the algorithm's checks on two windows. That also gives lazy layers their shapes."""
        indices = torch.tensor([1, 2], device=self.windows.device) * len(self.windows) // 3
        batch = self.loader.batch(self.windows, self.windows.fields(indices))
        self.algorithm.check(self.model, batch)

    def _check_plugin_gradients(self) -> None:
        batch, hint, _ = next(self.loader.micro_batches(0, self._slices))
        with evaluating(self.model, self.device), torch.enable_grad():
            for phase in self.phases(0):
                optimisers = [self.optimisers[name] for name in phase.split("+")]
                groups = [group for optimiser in optimisers for group in optimiser.param_groups]
                weights = [w for group in groups for w in group["params"] if w.requires_grad]
                total = self._summed_losses(phase, batch, hint).sum()
                contract.check_gradients(phase, total, weights)

    def _action_errors(self) -> dict[str, float]:
        steps = self.agent.card.eval.execute or 1
        if errors := self.validator.errors(steps):
            what = "root mean square error" if self.spec.continuous else "share of wrong choices"
            over = (
                f", over the {steps} actions of a chunk that are carried out," if steps > 1 else ""
            )
            model, repeating = errors.values()
            say(
                f"On held-out episodes its {what}{over} is {model:.3g}. Repeating the last action "
                f"gives {repeating:.3g}."
            )
        return errors


def check(settings: RlSettings, model: nn.Module | None) -> None:
    """Refuse what can be refused without the data."""
    if settings.train.init_from and not algorithm_class(settings.model.policy).takes_init_from:
        raise UserError(
            f"--policy {settings.model.policy} takes no --init-from. Train it on the old and the "
            "new logs."
        )
    if settings.eval.device:
        choose_device(settings.eval.device)
    if model is not None:
        leaks.check_signature(model, settings.cnt)


def facts(store: Store) -> dict[str, Any]:
    """Return what config.json says of the data."""
    return {
        "store": str(store.path.resolve()),
        "fingerprint": store.fingerprint,
        "source": store.source,
        "steps": len(store.actions),
        "episodes": len(store),
        "mean_return": store.returns.mean() if store.has_rewards else None,
        "best_return": store.returns.max() if store.has_rewards else None,
    }
