"""What `plan` needs to know about a model, from its config or from a parameter count alone."""

import re
from dataclasses import dataclass
from typing import Any

from swapstore.errors import ConfigError

_COUNT = re.compile(r"(\d[\d_,]{0,30}(?:\.\d{0,9})?(?:e\+?\d{1,2})?)\s*([kmbt]?)")
_MOST_PARAMETERS = 1e14
_MOST_LAYERS = 4096
_PRECISIONS = {"torch.bfloat16": "bf16", "torch.float16": "fp16"}


@dataclass(frozen=True)
class Outline:
    """A model's proportions. Sizes are in elements."""

    parameters: int
    tensors: int
    largest: int  # with each expert counted by itself
    largest_untiled: int  # of the tensors that have to fit in the pool whole
    looked_up: int  # an embedding that is not tied, which backward does not read
    linear_edges: int  # inputs plus outputs, over the linear layers that LoRA would adapt
    layers: int
    hidden: int
    intermediate: int
    vocabulary: int
    precision: str = "fp32"
    small: int = 0  # in tensors that keep 32-bit state at state_bits=8
    linear: int = 0  # in the layers that a quantizer would pack
    quantization: str | None = None  # the checkpoint's own
    experts: int = 0
    routed_share: float = 1.0  # of the experts, for each token
    cached: int = 0  # keys and values, for each token


def outline_of(model: str) -> Outline:
    if match := _COUNT.fullmatch(model.strip().lower()):
        count = float(re.sub("[,_]", "", match[1])) * 1000 ** " kmbt".index(match[2] or " ")
        if not 1000 <= count <= _MOST_PARAMETERS:
            raise ConfigError(f"{model!r} is not between a thousand and 100T parameters.")
        return _typical(round(count))
    return _from_transformers(model)


def _typical(parameters: int) -> Outline:
    """A transformer of the usual proportions: 12 h² parameters a layer, and h / 128 layers."""
    hidden = round((parameters * 128 / 12) ** (1 / 3))
    layers = max(1, round(parameters / (12 * hidden**2)))
    vocabulary = min(32_000, parameters // (4 * hidden) + 1)
    intermediate = hidden * 8 // 3
    return Outline(
        parameters,
        tensors=9 * layers + 3,
        largest=min(parameters, hidden * max(vocabulary, intermediate)),
        largest_untiled=0,
        looked_up=0,
        linear_edges=layers * (11 * hidden + 3 * intermediate),
        layers=layers,
        hidden=hidden,
        intermediate=intermediate,
        vocabulary=vocabulary,
        linear=max(0, parameters - 2 * vocabulary * hidden),
        cached=2 * layers * hidden,
    )


def _from_transformers(name: str) -> Outline:
    """Fetches the config alone, and builds the model on the meta device."""
    from swapstore.hf.pretrained import require_transformers

    require_transformers()
    import torch
    import transformers

    from swapstore.hf.checkpoint import architecture_of, is_quantized, quantizations_in, read_config
    from swapstore.optim.compact import bits_for

    try:
        config = read_config(name, {"trust_remote_code": False})
    except Exception as error:  # transformers has many kinds
        raise ConfigError(
            f"{name!r} is neither a parameter count, such as 7B, nor a model whose config can be "
            f"read: {str(error).partition(chr(10))[0]}"
        ) from None
    text, given = config.get_text_config(), quantizations_in(config)
    quantization = _quantization_of(name, given) if is_quantized(name, given) else None
    if (layers := _first(text, "num_hidden_layers", "num_layers")) > _MOST_LAYERS:
        raise ConfigError(f"{name!r} has over {_MOST_LAYERS} layers. Give its parameter count.")
    loader = architecture_of(name, config) if config.architectures else transformers.AutoModel
    try:
        with torch.device("meta"):
            model = (getattr(loader, "_from_config", None) or loader.from_config)(config)
    except Exception as error:
        raise ConfigError(
            f"No model can be built from the config of {name!r}: {error!r:.300}"
        ) from None
    parameters, head = list(model.parameters()), model.get_output_embeddings()
    tables = [m.weight for m in model.modules() if isinstance(m, torch.nn.Embedding)]
    linear = torch.nn.Linear, transformers.pytorch_utils.Conv1D
    hidden = _first(text, "hidden_size", "d_model")
    layers_of = [m for m in model.modules() if isinstance(m, linear) and m is not head]
    count = _first(text, "num_local_experts", "num_experts", "n_routed_experts")
    routed = _first(text, "num_experts_per_tok")
    stacks = {p for p in parameters if routed and p.dim() == 3 and len(p) == count}
    whole = [p.numel() for p in parameters if p.dim() > 2 and p not in stacks]
    largest_expert = max((p.numel() // count for p in stacks), default=0)
    width = _first(text, "intermediate_size", "d_ff", "ffn_dim") or 4 * hidden
    heads = _first(text, "num_attention_heads") or 1
    cached = (_first(text, "num_key_value_heads") or heads) * (
        _first(text, "head_dim") or hidden // heads
    )
    return Outline(
        parameters=sum(p.numel() for p in parameters),
        tensors=len(parameters),
        largest=max([largest_expert, *(p.numel() for p in parameters if p not in stacks)]),
        largest_untiled=max([largest_expert, *whole]),
        looked_up=sum(t.numel() for t in set(tables) if t is not getattr(head, "weight", None)),
        linear_edges=sum(sum(m.weight.shape) for m in layers_of),
        layers=layers or 1,
        hidden=hidden,
        intermediate=routed * (_first(text, "moe_intermediate_size") or width) if stacks else width,
        vocabulary=0 if head is None else _first(text, "vocab_size"),
        precision=_PRECISIONS.get(str(config.dtype), "fp32"),
        small=sum(p.numel() for p in parameters if bits_for(p, 8) == 32),
        linear=sum(m.weight.numel() for m in layers_of),
        quantization=quantization,
        experts=sum(p.numel() for p in stacks),
        routed_share=min(1, routed / count) if stacks else 1,
        cached=2 * layers * cached,
    )


def _quantization_of(name: str, given: list[Any]) -> str:
    settings = next(filter(None, given))
    fields = settings if isinstance(settings, dict) else vars(settings)
    if not (fields.get("load_in_4bit") or fields.get("load_in_8bit")):
        raise ConfigError(
            f"Only bitsandbytes' sizes are known. Plan for what {name!r} was made from."
        )
    return "nf4" if fields.get("load_in_4bit") else "int8"


def _first(config: Any, *names: str) -> int:
    return next((v for name in names if isinstance(v := getattr(config, name, None), int)), 0)
