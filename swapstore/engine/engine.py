"""The object that a DeepSpeed script trains through."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Self
from weakref import WeakMethod, ref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

from swapstore import running
from swapstore.checkpoint import export, folder, names
from swapstore.checkpoint.loading import Missing, load
from swapstore.checkpoint.saving import save
from swapstore.checkpoint.zero import is_zero
from swapstore.distributed import launching, lockstep
from swapstore.distributed.ranks import Ranks
from swapstore.engine import checkpointing, crossing, extras, saving, schedules, stores, weights
from swapstore.engine.config import Config, fill
from swapstore.engine.getters import Getters
from swapstore.engine.loader import make_loader
from swapstore.engine.progress import Progress
from swapstore.engine.wrapped import look_wrapped
from swapstore.errors import ConfigError
from swapstore.log import logger
from swapstore.optim.base import RuleOptimizer, all_parameters
from swapstore.paging import leave_device, offload_activations
from swapstore.store import Store, signals
from swapstore.training.accumulation import Accumulator
from swapstore.training.interleaving.group import current_call
from swapstore.training.interleaving.planning import advise
from swapstore.training.placing import device_for
from swapstore.training.scaling import LossScaler
from swapstore.training.updater import Updater

_COUNTERS = ("micro_steps", "global_steps", "global_samples", "skipped_steps")

_optimizers: list[ref[Optimizer]] = []  # of all engines, the latest last


class Engine(Getters, nn.Module):
    """Call it for the forward pass, then `backward(loss)` and `step()`, once per micro-batch.

    Any attribute that it lacks is the model's.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: Optimizer | None,
        lr_scheduler: Any,
        config: Config,
        store: Store,
        collate_fn: Any = None,
    ) -> None:
        super().__init__()
        self.module = module
        self.optimizer = optimizer
        self.lr_scheduler = lr_scheduler
        self.store = store
        self.collate_fn = collate_fn
        self.training_dataloader: DataLoader[Any] | None = None
        self.device = device_for(module)
        self.local_rank, self.global_rank = launching.local_rank(), launching.global_rank()
        self.world_size = self.dp_world_size = launching.world_size()
        self._micro_steps = self.global_steps = self.global_samples = self.skipped_steps = 0
        self._config = config
        self._batches = config.batches(self.world_size)
        self._scaler = LossScaler(config.fp16)
        self._progress = Progress(config, store)
        self._boundary: bool | None = None
        self._loss: Tensor | None = None
        self._losses = 0  # since the last update
        self._trained = list if optimizer is None else functools.partial(all_parameters, optimizer)
        self._gradients = Accumulator(
            self._trained, self._scaler, self._batches.accumulation, module
        )
        boundary = WeakMethod(self.is_gradient_accumulation_boundary)  # not a cycle
        self._gradients.is_boundary = lambda: bool((ask := boundary()) and ask())
        self._updater: Updater | None = None
        if optimizer is not None:
            self._updater = Updater(optimizer, self._gradients, config.gradient_clipping)
            look_wrapped(optimizer)
            _optimizers[:] = [*(each for each in _optimizers if each()), ref(optimizer)]
        self._batch_start = 0  # `micro_steps` at the last update
        self._interruptions = signals.interruptions()  # at the last `step`
        stores.join(store, self)
        checkpointing._follow(store, config.activation_checkpointing.cpu_checkpointing)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__"):
                raise
            return getattr(self.module, name)

    @property
    def micro_steps(self) -> int:
        call = current_call()
        return self._micro_steps + (call.steps_owed() if call else 0)

    @micro_steps.setter
    def micro_steps(self, count: int) -> None:
        self._micro_steps = count

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._config.fp16.enabled and self._config.fp16.auto_cast:
            args = tree_map_only(Tensor, _halved, args)  # DeepSpeed leaves keyword arguments alone
        self._gradients.watch()
        with self._progress.timing("forward"), contextlib.ExitStack() as stack:
            if self._config.activation_checkpointing.cpu_checkpointing:
                stack.enter_context(offload_activations(self.store))
            return self.module(*args, **kwargs)

    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        """Accumulates this micro-batch's share of the gradient; returns its share of the loss."""
        share = loss / self._batches.accumulation if scale_wrt_gas else loss
        self._note_loss(loss)
        with self._progress.timing("backward"):
            self._gradients.backward(share, retain_graph=retain_graph)
        return share

    def scale(self, loss: Tensor) -> Tensor:
        """For a loop that calls the loss's own `backward`, and needs fp16's loss scale."""
        self._note_loss(loss)
        return self._gradients.scale(loss / self._batches.accumulation)

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Ends a micro-batch. After the last of a batch, it updates the weights."""
        if self._updater is None:
            raise ConfigError(
                'There is no optimizer. Add an "optimizer" section to the config, '
                "or pass `optimizer=` to initialize."
            )
        if call := current_call():
            call.wait_for_earlier()
            call.has_stepped = True
            vars(self).update(call.notes)
        self._updater.was_applied = False
        unmanaged = self._boundary is None and not self._config.managed_gradient_accumulation
        with signals.Postponed():  # so that a handler finds the counters and the state in step
            if unmanaged or self.is_gradient_accumulation_boundary():
                with self._progress.timing("step"):
                    self._update(self._updater, lr_kwargs or {})
                self._progress.note_step(self.global_steps, self._updater, self._loss)
                self._batch_start = self.micro_steps + 1
            self._gradients.hold()
            self._gradients.watch()
            self.micro_steps += 1
            self._interruptions = signals.interruptions()

    def zero_grad(self, set_to_none: bool = True) -> None:
        if isinstance(self.optimizer, RuleOptimizer):
            self.optimizer._in_backward.zero_grad(set_to_none)
        super().zero_grad(set_to_none)

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` will update the weights."""
        call = current_call()
        if (boundary := (call.notes if call else {}).get("_boundary", self._boundary)) is not None:
            return bool(boundary)
        managed = self._config.managed_gradient_accumulation
        return managed and (self.micro_steps + 1) % self._batches.accumulation == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        self._keep(_boundary=is_boundary)
        if is_boundary and (call := current_call()):
            call.end_update()

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Changes the number of micro-batches, and keeps their size."""
        self._set_batches(train_batch_size, self._batches.micro, None)

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        self._set_batches(None, micro_batch_size, self._batches.accumulation)

    def was_step_applied(self) -> bool:
        return bool(self._updater and self._updater.was_applied)

    def get_global_grad_norm(self) -> float | None:
        """At the last update, before clipping."""
        return self._updater.norm if self._updater else None

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in getattr(self.optimizer, "param_groups", ())]

    def get_mom(self) -> list[Any]:
        groups = getattr(self.optimizer, "param_groups", ())
        return [group.get("betas", group.get("momentum", 0.0)) for group in groups]

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accepted for DeepSpeed's sake. Unreduced gradients would fill the RAM, so none wait."""
        yield

    def empty_partition_cache(self) -> None:
        """Accepted for DeepSpeed's sake: the pool empties itself."""

    def offload_states(
        self,
        include: object = None,
        device: object = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Frees the GPU. Optimizer state is never there, and the rest comes back as it is used."""
        leave_device(self.module.parameters())
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def reload_states(self, non_blocking: bool = False) -> None:
        """Accepted for DeepSpeed's sake: weights are fetched ahead of their use."""

    def compile(self, *args: Any, compile_kwargs: Any = None, **kwargs: Any) -> None:
        super().compile(*args, **kwargs, **compile_kwargs or {})

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Any = None,
        num_local_io_workers: int | None = None,
    ) -> DataLoader[Any]:
        """A loader of this rank's micro-batches, shuffled unless `route` is for evaluation."""
        return make_loader(
            dataset,
            batch_size or self._batches.micro,
            shuffle=route not in ("eval", "predict"),
            sampler=data_sampler,
            collate_fn=collate_fn or self.collate_fn,
            num_workers=num_local_io_workers or 0,
            pin_memory=pin_memory and self.device.type == "cuda",
            drop_last=self._config.dataloader_drop_last,
        )

    @signals.postponing
    def save_checkpoint(
        self,
        save_dir: folder.Location,
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Saves all that a resume needs, at any micro-batch, to the folder `save_dir/tag`."""
        tag = f"global_step{self.global_steps}" if tag is None else tag
        state = {name: getattr(self, name) for name in _COUNTERS} | {
            "scheduler": None if self.lr_scheduler is None else self.lr_scheduler.state_dict(),
            "scheduler_kind": type(self.lr_scheduler).__name__,
            "loss_scaler": self._scaler.state_dict(),
            "gradient_scale": self._scaler.scale,
        }
        path = saving.folder_for(save_dir, tag, save_latest)
        extra = {"engine": state, "client_state": saving.to_plain(client_state or {})}
        write = functools.partial(
            save, path, self.module, self.optimizer, with_frozen=not exclude_frozen_parameters
        )
        ranks = Ranks.of(self.module)
        interrupted = signals.in_handler() or signals.interruptions() != self._interruptions
        if interrupted and self._gradients.has_unheld:
            state["micro_steps"] = self._batch_start
            write(extra)
            logger.warning("A signal came in a micro-batch, so the last whole step is saved.")
        else:
            is_holding = self._gradients.is_holding
            with self._gradients.scaled():
                lockstep.synchronize(self._trained())
                write(extra, with_gradients=True)
            if is_holding:
                self._gradients.hold()
        with ranks.fail_together():
            if save_latest and ranks.rank == 0:
                saving.note_latest(save_dir, tag)
        return True

    @signals.postponing
    def load_checkpoint(
        self,
        load_dir: folder.Location,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: None = None,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Returns the checkpoint's path and `client_state`, or two Nones if there is no latest."""
        if custom_load_fn is not None:
            raise ConfigError("load_checkpoint does not support custom_load_fn.")
        with (ranks := Ranks.of(self.module)).fail_together():
            found = None if ranks.rank else saving.find(load_dir, tag)
        if (path := ranks.exchange(found)[0]) is None:
            return None, None
        optimizer = self.optimizer if load_optimizer_states and not load_module_only else None
        scheduler = self.lr_scheduler if load_lr_scheduler_states and not load_module_only else None
        Accumulator.close()
        missing: Missing = "none" if load_module_strict else "any"
        if is_zero(path):
            accumulation = self._batches.accumulation
            extra = crossing.load_run(
                path, self.module, optimizer, scheduler, missing, accumulation
            )
        else:
            check = functools.partial(extras.check_engines, scheduler)
            extra = load(path, self.module, optimizer, missing, optimizer is not None, check)
        state = extra["engine"]
        if not load_module_only:
            for name in _COUNTERS:
                setattr(self, name, state[name])
            managed = self._config.managed_gradient_accumulation
            partway = self.micro_steps % self._batches.accumulation if managed else 0
            self._batch_start = self.micro_steps - partway
        if scheduler is not None:
            scheduler.load_state_dict(state["scheduler"])
        if optimizer is not None and self._updater:
            self._updater.restore_scale(state["loss_scaler"])
            self._gradients.adopt(state["gradient_scale"])
        return str(path), saving.from_plain(extra["client_state"])

    def save_16bit_model(
        self,
        save_dir: folder.Location,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Streams the weights, in the precision that they train in, to one file."""
        path = folder.resolve(save_dir) / save_filename
        export.export_file(path, self.module, with_frozen=not exclude_frozen_parameters)
        return True

    save_fp16_model = save_16bit_model

    def module_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any]:
        state = names.state_of(self.module, with_frozen=not exclude_frozen_parameters)
        return {name: v.detach() if isinstance(v, Tensor) else v for name, v in state.items()}

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        return weights.consolidated(self.module, with_frozen=not exclude_frozen_parameters)

    _consolidated_16bit_state_dict = _zero3_consolidated_16bit_state_dict

    def close(self) -> None:
        """Closes the store that the config opened, unless another engine still uses it."""
        stores.leave(self.store, self)

    def destroy(self) -> None:
        """Scripts that were written for DeepSpeed go on using the model, so theirs stays open."""
        if not running.is_standing_in:
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _micro_batches_to_update(self) -> int | None:
        """For `interleave`. None if the script decides."""
        if self._boundary is not None or not self._config.managed_gradient_accumulation:
            return None
        return self._batches.accumulation - self.micro_steps % self._batches.accumulation

    def _keep(self, **attributes: object) -> None:
        """An interleaved micro-batch keeps them to itself until its `step`."""
        call = current_call()
        (call.notes if call else vars(self)).update(attributes)

    def _note_loss(self, loss: Tensor) -> None:
        self._keep(_loss=loss.detach())
        self._losses += 1

    def _update(self, updater: Updater, lr_kwargs: dict[str, Any]) -> None:
        flag = ", or with a Trainer add --interleave" * running.is_standing_in
        advise(self.module, self._gradients.passes, f"see swapstore.interleave{flag}")
        is_applied = updater.step()
        updater.optimizer.zero_grad()
        if not is_applied:
            self.skipped_steps += 1
        elif self.lr_scheduler is not None:
            schedules.advance(self.lr_scheduler, lr_kwargs, self._batches.total)
        self.global_steps += 1
        total, _, accumulation = self._batches
        managed = self._config.managed_gradient_accumulation
        self.global_samples += total if managed else total // accumulation * self._losses
        self._losses = 0

    def _set_batches(self, total: int | None, micro: int, accumulation: int | None) -> None:
        sizes = {
            "train_batch_size": total,
            "train_micro_batch_size_per_gpu": micro,
            "gradient_accumulation_steps": accumulation,
        }
        config = fill(self._config, sizes)
        self._batches, self._config = config.batches(self.world_size), config
        self._gradients.micro_batches = self._batches.accumulation
        self._gradients.watch()


def optimizer_of(parameter: Tensor) -> Optimizer | None:
    """That of the latest engine which trains it."""
    for optimizer in filter(None, (each() for each in reversed(_optimizers))):
        if parameter in optimizer.state or any(p is parameter for p in all_parameters(optimizer)):
            return optimizer
    return None


def _halved(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float16) if tensor.is_floating_point() else tensor
