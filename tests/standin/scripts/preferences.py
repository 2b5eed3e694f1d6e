"""TRL's DPO and GRPO, with the models given by name."""

import sys

import datasets
import transformers
import trl
from common import losses_of, report

PAIRS = [{"prompt": f"{n}+1?", "chosen": f" {n + 1}.", "rejected": " No."} for n in range(10, 26)]


def variety(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def main(source, out, batch, config=None):
    options = {"max_steps": 3, "logging_steps": 1, "learning_rate": 1e-3, "adam_epsilon": 1e-6}
    options |= {"bf16": False, "use_cpu": not config, "deepspeed": config, "save_strategy": "no"}
    options |= {"per_device_train_batch_size": int(batch), "disable_tqdm": True}
    data, tokenizer = datasets.Dataset.from_list(PAIRS), transformers.ByT5Tokenizer()
    dpo = trl.DPOTrainer(
        source, args=trl.DPOConfig(out, **options), train_dataset=data, processing_class=tokenizer
    )
    dpo.train()
    narrow = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="bfloat16")
    is_zero_3 = transformers.integrations.is_deepspeed_zero3_enabled()
    assert narrow.dtype.itemsize == (4 if is_zero_3 else 2)  # as ZeRO-3 has it
    options |= {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}
    grpo = trl.GRPOTrainer(
        source,
        variety,
        trl.GRPOConfig(out, **options),
        data.select_columns("prompt"),
        processing_class=tokenizer,
    )
    grpo.train()
    models = dpo.model_wrapped, dpo.ref_model, grpo.model_wrapped, grpo.ref_model
    stores = {id(model.store) for model in models if hasattr(model, "store")}
    results = {"dpo": losses_of(dpo), "stores": len(stores)}
    results |= {key: losses_of(grpo, key) for key in ("grad_norm", "reward", "kl")}
    report(out, dpo.model_wrapped, **results)


if __name__ == "__main__":
    main(*sys.argv[1:])
