"""The run in `saved/trainer`, which transformers' Trainer made on DeepSpeed 0.20.3 itself:

    torchrun --standalone tests/zero/trainer_run.py OUT

Given a checkpoint after OUT, it resumes from that.
"""

import json
import sys
from pathlib import Path

import torch
import transformers

DATA = [{"input_ids": ids, "labels": ids} for ids in torch.arange(31).unfold(0, 8, 1)]
CONFIG = {
    **dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto"),
    "gradient_clipping": "auto",
    # It makes one parameter group, where the plain Trainer has two.
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "eps", "weight_decay"], "auto")},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
}


def train(library, out, checkpoint=None, config=CONFIG):
    options = {"learning_rate": 1e-2, "adam_epsilon": 1e-5, "weight_decay": 0.5, "max_steps": 6}
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    args = library.TrainingArguments(
        out, save_steps=2, logging_steps=1, deepspeed=config, **options
    )
    torch.manual_seed(1 if checkpoint else 0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 32}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    trainer = library.Trainer(model, args, train_dataset=DATA)
    trainer.train(resume_from_checkpoint=checkpoint)
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


if __name__ == "__main__":
    losses = train(transformers, *sys.argv[1:])
    Path(sys.argv[1], "losses.json").write_text(json.dumps(losses))
