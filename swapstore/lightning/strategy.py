"""The strategy. Lightning's DDP gives it the launcher, the process group and the samplers."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.optim import Optimizer

from swapstore.checkpoint import folder
from swapstore.distributed import lockstep, sharding
from swapstore.distributed.ranks import Ranks
from swapstore.distributed.units import NOT_CALLED
from swapstore.engine import adopting, placing
from swapstore.engine.config import load_config
from swapstore.engine.stores import store_for
from swapstore.errors import ConfigError
from swapstore.lightning import checkpoints
from swapstore.optim import clip_grad_norm_
from swapstore.optim.base import RuleOptimizer, all_parameters
from swapstore.optim.masters import step_on_masters
from swapstore.paging import store_of
from swapstore.paging.models import building_with
from swapstore.store import Store

Folder = str | os.PathLike[str]


class SwapStoreStrategy(DDPStrategy):
    """Pages the model and its optimizers' state, and shards them if there are several devices.

    The first six arguments are the config's keys of the same names, and `server` is the socket of
    the service. Others go to `DDPStrategy`, such as `timeout`.
    """

    strategy_name = "swapstore"

    def __init__(
        self,
        nvme_path: Folder | Sequence[Folder] | None,
        host_memory: int | str | None = None,
        *,
        device_memory: int | str | None = None,
        state_bits: int | None = None,
        update_in_backward: bool | None = None,
        metrics_port: int | None = None,
        server: Folder | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if self._ddp_kwargs:
            raise ConfigError(f"SwapStoreStrategy does not take {', '.join(self._ddp_kwargs)}.")
        ours = {"host_memory": host_memory, "device_memory": device_memory, "server": server}
        ours |= {"state_bits": state_bits, "update_in_backward": update_in_backward}
        offload = {"device": "nvme", "nvme_path": nvme_path} if nvme_path else {}
        self._config = load_config(
            {
                "gradient_clipping": 0,
                "zero_optimization": {"offload_param": offload},
                "swapstore": ours | {"metrics_port": metrics_port},
            }
        )
        self._store: Store | None = None

    @property
    def store(self) -> Store:
        """For `hf.from_pretrained` in `configure_model`, and for the counters."""
        if self._store is None:
            self._announce_ranks()
            self._store = store_for(self._config)
        return self._store

    def setup_environment(self) -> None:
        self._announce_ranks()
        super().setup_environment()

    def _announce_ranks(self) -> None:
        """They divide the default budget and the cores."""
        if self.num_processes > 1:
            os.environ.setdefault("LOCAL_WORLD_SIZE", str(self.num_processes))

    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Around `configure_model`, and in `Trainer.init_module`."""
        building = building_with(self.store, keeps_values=self.is_global_zero)
        with self.precision_plugin.tensor_init_context(), building:
            yield

    def setup(self, trainer: "pl.Trainer") -> None:
        assert self.accelerator and self.lightning_module
        self.accelerator.setup(trainer)
        model = self.precision_plugin.convert_module(self.lightning_module)
        if self._layer_sync:
            model = self._layer_sync.apply(model)
        setattr(model, NOT_CALLED, True)
        self._store = store_of(model.parameters()) or self.store
        placing.place_by_config(model, self._config, self.root_device)
        for module in model.modules():  # `Module.to` would have told them
            if hasattr(module, "_device") and isinstance(module._device, torch.device):
                module._device = self.root_device
        self.model = model
        if self.world_size == 1:  # DDP's sampler would shuffle, and replace the user's own
            trainer._accelerator_connector.use_distributed_sampler = False
        if trainer.state.fn == TrainerFn.FITTING:
            _check_averaging(trainer)
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                sharding.rebind(optimizer)
                adopting.adopt(optimizer, self._config)
                _check_update_in_backward(optimizer, trainer)
                adopting.summarize(optimizer, self._config)
        self.setup_precision_plugin()
        vars(self.precision_plugin)["clip_grad_by_norm"] = _clip

    def model_to_device(self) -> None:
        """`setup` has placed it."""

    def on_predict_start(self) -> None:
        assert self.lightning_module
        counts = Ranks.of(self.lightning_module).exchange(
            self.lightning_module.trainer.num_predict_batches
        )
        if any(count != counts[0] for count in counts):
            raise ConfigError(
                f"The ranks have {counts} batches to predict, but a sharded model needs all of "
                "them for each. Choose a batch size that evens that out, or pad the data."
            )

    def pre_backward(self, closure_loss: Tensor) -> None:
        """There is no DDP to prepare."""

    def post_backward(self, closure_loss: Tensor) -> None:
        assert self.model
        lockstep.synchronize(list(self.model.parameters()))

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        plugin, model = self.precision_plugin, model or self.lightning_module
        if kwargs or getattr(plugin, "scaler", None) or _needs_closure(optimizer):
            return plugin.optimizer_step(optimizer, model=model, closure=closure, **kwargs)
        result = plugin._wrap_closure(model, optimizer, closure)
        step = functools.partial(step_on_masters, optimizer)
        optimizer.step() if isinstance(optimizer, RuleOptimizer) else step()
        return result

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        """`save_checkpoint` streams it."""
        return {}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Folder, storage_options: Any = None
    ) -> None:
        if storage_options is not None or "://" in str(filepath):
            raise ConfigError("SwapStoreStrategy saves to folders, with no URL or storage_options.")
        assert self.lightning_module
        path = Path(self.broadcast(filepath))
        checkpoints.write(path, checkpoint, self.lightning_module, self.optimizers)

    def load_checkpoint(
        self, checkpoint_path: Folder, weights_only: bool | None = None
    ) -> dict[str, Any]:
        path, model = self.broadcast(checkpoint_path), self.lightning_module
        if not os.path.isdir(path):  # another strategy's file, which passes through RAM
            return super().load_checkpoint(checkpoint_path, weights_only)  # type: ignore[arg-type]
        assert model
        optimizers = self.optimizers if model.trainer.state.fn == TrainerFn.FITTING else []
        strict = model.strict_loading
        return checkpoints.read(folder.resolve(path), model, optimizers, strict, weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if checkpoint["state_dict"]:
            super().load_model_state_dict(checkpoint, strict)

    def teardown(self) -> None:
        """The model stays paged."""
        assert self.cluster_environment and self.accelerator
        self.cluster_environment.teardown()
        self.precision_plugin.teardown()
        self.accelerator.teardown()


def _clip(optimizer: Optimizer, clip_val: float) -> None:
    clip_grad_norm_(all_parameters(optimizer), clip_val)


def _needs_closure(optimizer: Optimizer) -> bool:
    """As LBFGS does. One that is not ours gets it unless it has to step on masters."""
    is_narrow = any(parameter.itemsize == 2 for parameter in all_parameters(optimizer))
    return not (isinstance(optimizer, RuleOptimizer) or is_narrow)


def _check_averaging(trainer: "pl.Trainer") -> None:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        is_saved = isinstance(callback, WeightAveraging) and trainer.checkpoint_callback
        averages = isinstance(callback, WeightAveraging | StochasticWeightAveraging)
        if is_saved or (averages and trainer.world_size > 1):
            raise ConfigError(
                f"SwapStoreStrategy does not support {type(callback).__name__} with "
                f"{'checkpoints' if is_saved else 'several devices'}."
            )


def _check_update_in_backward(optimizer: Optimizer, trainer: "pl.Trainer") -> None:
    conflicts = {
        "gradient_clip_val": trainer.gradient_clip_val,
        "accumulate_grad_batches": trainer.accumulate_grad_batches > 1,
    }
    for name in filter(conflicts.get, conflicts):
        if getattr(optimizer, "update_in_backward", False):
            raise ConfigError(
                f"update_in_backward cannot go with the Trainer's {name}, since each weight "
                "changes as soon as one gradient of it is known. Turn one of them off."
            )
