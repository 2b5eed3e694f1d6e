"""A `Trainer` that trains a paged model, as the config in `TrainingArguments.deepspeed` says."""

import contextlib
import functools
import os
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor, nn
from torch.optim import Optimizer

from swapstore.checkpoint import folder
from swapstore.checkpoint.export import exportable, exporting
from swapstore.checkpoint.loading import load
from swapstore.checkpoint.saving import save
from swapstore.checkpoint.zero import is_zero
from swapstore.distributed import launching
from swapstore.distributed.ranks import Ranks
from swapstore.engine import adopting, checkpointing, crossing, extras, optimizers, placing, saving
from swapstore.engine.config import Config
from swapstore.engine.placing import DTYPES
from swapstore.engine.progress import Progress
from swapstore.engine.startup import check_accumulation, scheduler_from
from swapstore.errors import ConfigError
from swapstore.hf.accelerator import PagedAccelerator, SteppedOptimizer
from swapstore.hf.arguments import CLAIMED, ArgumentsMixin, config_of, filled_from, without_plugin
from swapstore.hf.interleaving import interleave_training_steps, stop_interleaving
from swapstore.hf.optimizers import check_class, reading_their_state, replacement_for
from swapstore.hf.streaming import streaming_into
from swapstore.paging import offload_activations, store_of
from swapstore.store import Store
from swapstore.training.interleaving.planning import advise
from swapstore.training.scaling import LossScaler

_FOLDER = "swapstore"  # within each of the Trainer's checkpoints

if TYPE_CHECKING:
    _Base: Any = transformers.Trainer
else:
    _Base = object


class TrainerMixin(_Base):  # type: ignore[misc]
    """Put it first among the bases of any subclass of `transformers.Trainer`.

    With neither a config nor a paged model, it changes nothing.
    """

    store: Store | None = None  # where the model's training state lives
    _config: Config  # with "auto" unfilled
    _settings: Config | None = None
    _whole_weights: dict[str, Tensor] | None = None  # of a sharded model, while it is saved

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Models that the trainer loads by name, as TRL's do, stream into the store."""
        given = *args, *kwargs.values()
        models = (model for model in given if isinstance(model, nn.Module))
        configured = (a for a in given if isinstance(a, ArgumentsMixin) and vars(a)["deepspeed"])
        store = store_of(p for model in models for p in model.parameters())
        store = store or next((arguments.store for arguments in configured), None)
        with streaming_into(store) if store else contextlib.nullcontext():
            super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        paged = isinstance(self.model, nn.Module) and store_of(self.model.parameters())
        has_plugin = getattr(args, "deepspeed_plugin", None) is not None
        if not (args.deepspeed or paged or has_plugin):
            super().create_accelerator_and_postprocess()
            return
        if has_plugin or args.fsdp:
            raise ConfigError(
                "These TrainingArguments have set up DeepSpeed or FSDP. Use "
                "swapstore.hf.TrainingArguments or ArgumentsMixin, and leave `fsdp` unset."
            )
        if args.n_gpu > 1:
            args._n_gpu = 1  # as with DeepSpeed: several GPUs take torchrun, not DataParallel
        if (ranks := launching.world_size()) != args.world_size:
            raise ConfigError(
                f"There are {ranks} ranks, and these TrainingArguments see {args.world_size}, so "
                "the data would not be shared out. Use swapstore.hf.TrainingArguments with a "
                "`deepspeed=` config. For separate runs, set WORLD_SIZE=1."
            )
        self._config = config_of(args)
        settings = self._follow_arguments()
        setattr(args, CLAIMED, True)
        with without_plugin():
            super().create_accelerator_and_postprocess()
        self.accelerator.place_other = functools.partial(_place_other, weakref.ref(self))
        self.accelerator.__class__ = PagedAccelerator
        self.accelerator.loss_scaler = LossScaler(settings.fp16)
        self.accelerator.adopt = functools.partial(_adopt, args, self._config)
        if getattr(self.model, "quantization_method", None) == "bitsandbytes":
            self._move_model_to_device(self.model, args.device)  # which the Trainer would skip

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self._settings:
            settings = self._follow_arguments()
            placing.follow_accumulation_dtype(self.model.parameters(), settings)  # for any new ones
            if isinstance(self.optimizer, SteppedOptimizer):  # an earlier call has adopted it
                adopting.adopt(self._bare_optimizer, settings, adopting.TRAINER)
        try:
            return super().train(*args, **kwargs)
        finally:
            stop_interleaving(self)

    def _follow_arguments(self) -> Config:
        """Fills the config again, since scripts change `args` after the Trainer is made."""
        settings = filled_from(self.args, self._config)
        if self._settings and settings.precision != self._settings.precision:
            raise ConfigError(
                f"The arguments now ask for {settings.precision}, but the Trainer has the model in "
                f"{self._settings.precision}. Set fp16 and bf16 before you make the Trainer."
            )
        check_accumulation(settings)
        if settings.swapstore.update_in_backward:
            adopting.check_update_in_backward(settings, adopting.TRAINER)
        if self.args.save_on_each_node:
            saving.require_one_node("save_on_each_node")
        self._settings = settings
        return settings

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        built: dict[str, Any] = super()._build_accelerator_args(**kwargs)
        # As with DeepSpeed, 16-bit training is in the weights' dtype, and not under autocast.
        return built | {"mixed_precision": "no"} if self._settings else built

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if self._settings is None:
            super()._move_model_to_device(model, device)
            return
        self.store = store = placing.place_by_config(model, self._settings, device)
        self._progress = Progress(self._settings, store)
        checkpointing._follow(store, self._settings.activation_checkpointing.cpu_checkpointing)

    @property
    def place_model_on_device(self) -> bool:
        return self._settings is not None or self._places_model

    @place_model_on_device.setter
    def place_model_on_device(self, value: bool) -> None:
        self._places_model = value

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        """The config's, on the Trainer's parameter groups, unless the user chose another."""
        settings = filled_from(self.args, self._config) if self._settings else None
        if settings and self.optimizer_cls_and_kwargs:
            check_class(*self.optimizer_cls_and_kwargs)
        chosen = self.optimizer_cls_and_kwargs or not self.args.optim.startswith("adamw_torch")
        if settings and (section := settings.optimizer) and self.optimizer is None and not chosen:
            decaying = set(self.get_decay_parameter_names(self.model))
            trained = [(n, p) for n, p in self.model.named_parameters() if p.requires_grad]
            decay = section.params.get("weight_decay", self.args.weight_decay)
            groups = [
                {"params": [p for name, p in trained if name in decaying], "weight_decay": decay},
                {"params": [p for name, p in trained if name not in decaying], "weight_decay": 0.0},
            ]
            self.optimizer: Any = optimizers.from_config(section.type, section.params, groups)
            adopting.adopt(self.optimizer, settings, adopting.TRAINER, is_configs=True)
        optimizer: Optimizer = super().create_optimizer(*args, **kwargs)
        return optimizer

    @classmethod
    def get_optimizer_cls_and_kwargs(cls, args: Any, *others: Any, **kwargs: Any) -> Any:
        is_paged = vars(args).get(CLAIMED)
        ours = is_paged and replacement_for(args, filled_from(args, config_of(args)))
        return ours or super().get_optimizer_cls_and_kwargs(args, *others, **kwargs)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self._settings and self._settings.scheduler and self.lr_scheduler is None:
            settings = filled_from(self.args, self._config, num_training_steps)
            self.lr_scheduler: Any = scheduler_from(settings, optimizer or self.optimizer)
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(*args, **kwargs)
        if self._settings and self._settings.swapstore.interleave:
            interleave_training_steps(self, batches)
        elif self._settings:
            advise(self.model, len(batches), 'add "swapstore": {"interleave": true} to the config')
        return batches, items

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        """With whole parameters among shards, the Trainer would clip by itself: before the whole
        gradients are averaged, and with the loss scale still on."""
        return self._settings is None and super()._has_mixed_mesh_grads(model)

    def compute_loss_context_manager(self) -> contextlib.ExitStack:
        stack: contextlib.ExitStack = super().compute_loss_context_manager()
        if self._settings and self.store and self.model.training:
            stack.enter_context(self._progress.timing("forward"))
            if self._settings.activation_checkpointing.cpu_checkpointing:
                stack.enter_context(offload_activations(self.store))
        return stack

    def _prepare_input(self, data: Any) -> Any:
        data = super()._prepare_input(data)
        precision = self._settings.precision if self._settings else "fp32"
        narrows = precision != "fp32" and isinstance(data, Tensor) and data.is_floating_point()
        return data.to(DTYPES[precision]) if narrows else data

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self._settings and self.accelerator.updater:
            self._progress.note_step(self.state.global_step, self.accelerator.updater)
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        with contextlib.ExitStack() as stack:
            if Ranks.of(self.model).size > 1:
                target = self.args.output_dir if output_dir is None else output_dir
                export = exporting(target, self.model, exportable(self.model))
                self._whole_weights = stack.enter_context(export)
                stack.callback(setattr, self, "_whole_weights", None)
            super().save_model(output_dir, _internal_call)
        only_weights = self.args.save_only_model and self.args.load_best_model_at_end
        if self._settings and _internal_call and only_weights and output_dir:
            save(Path(output_dir, _FOLDER), self.model, None, None, with_frozen=self._saves_frozen)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, self._whole_weights or state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._settings is None:
            super()._save_optimizer_and_scheduler(output_dir)
            return
        extra = {
            "scheduler": self.lr_scheduler.state_dict(),
            "loss_scaler": self.accelerator.loss_scaler.state_dict(),
        }
        path = Path(output_dir, _FOLDER)
        save(path, self.model, self._bare_optimizer, extra, with_frozen=self._saves_frozen)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Ours is loaded later and at once, when the optimizer exists."""
        if not (self._is_ours(resume_from_checkpoint) or self._engines(resume_from_checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and (path := self._engines(checkpoint)):
            self._resume_engines(path, Path(checkpoint, "scheduler.pt"))
            return
        if checkpoint is None or not self._is_ours(checkpoint):
            with reading_their_state(self._bare_optimizer):
                super()._load_optimizer_and_scheduler(checkpoint)
            return
        path = Path(checkpoint, _FOLDER)
        with folder.opened(path) as (manifest, _):
            optimizer = self._bare_optimizer if manifest.optimizer else None
        # The Trainer restores the random generators itself, once it has skipped the batches.
        restore = functools.partial(load, path, self.model, missing="frozen", with_randomness=False)
        if optimizer is None:
            restore(None)
            return
        check = functools.partial(extras.check_trainers, self.lr_scheduler)
        extra = restore(optimizer, check_extra=check)
        self.lr_scheduler.load_state_dict(extra["scheduler"])
        self.accelerator.updater.restore_scale(extra["loss_scaler"])

    def _load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        if self._is_ours(best):
            load(Path(best, _FOLDER), self.model, None, "frozen", with_randomness=False)
        elif path := self._engines(best):
            crossing.load_run(path, self.model, None, None, "frozen")
        else:
            super()._load_best_model()

    def _engines(self, checkpoint: str) -> Path | None:
        """The folder in it that DeepSpeed's engine saved."""
        path = max(Path(checkpoint).glob("global_step*"), default=None) if self._settings else None
        if path and not is_zero(path):
            raise ConfigError(
                f"transformers' own Trainer saved {checkpoint!r} under `swapstore run`. Resume it "
                "in the same way."
            )
        return path

    def _resume_engines(self, path: Path, beside: Path) -> None:
        schedule = torch.load(beside, weights_only=True) if beside.exists() else None
        optimizer, scheduler = self._bare_optimizer, self.lr_scheduler
        extra = crossing.load_run(path, self.model, optimizer, scheduler, "frozen", 1, schedule)
        scheduler.load_state_dict(extra["engine"]["scheduler"])
        self.accelerator.updater.restore_scale(extra["engine"]["loss_scaler"])

    def _is_ours(self, checkpoint: str) -> bool:
        found = os.path.lexists(Path(checkpoint, _FOLDER))
        if found and self._settings is None:
            raise ConfigError(f"{checkpoint!r} needs the `deepspeed=` config to be resumed.")
        return found

    @property
    def _bare_optimizer(self) -> Optimizer:
        optimizer = self.optimizer
        return optimizer.optimizer if isinstance(optimizer, SteppedOptimizer) else optimizer  # type: ignore[no-any-return]

    @property
    def _saves_frozen(self) -> bool:
        """An adapter's checkpoints leave the base model out, as the plain Trainer's do."""
        return not getattr(self.model, "peft_config", None)


def _place_other(reference: weakref.ref[TrainerMixin], model: nn.Module) -> None:
    """Anything that is not the trained model, or a wrapper round it, goes to that one's store."""
    if (trainer := reference()) and trainer._settings and trainer.store:
        trained = set(map(id, trainer.model.parameters()))
        if trained.isdisjoint(map(id, model.parameters())):
            placing.place_by_config(model, trainer._settings, trainer.args.device, trainer.store)


def _adopt(args: Any, config: Config, optimizer: Optimizer) -> None:
    settings = filled_from(args, config)
    adopting.adopt(optimizer, settings, adopting.TRAINER)
    adopting.summarize(optimizer, settings)


class Trainer(TrainerMixin, transformers.Trainer):
    """transformers' own, on a model that lives in the config's store."""
