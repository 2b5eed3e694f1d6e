"""transformers' own Trainer: it evaluates, trains, loads the best model, saves, and resumes."""

import dataclasses
import sys

import transformers
from common import DATA, losses_of, report


@dataclasses.dataclass
class Options:
    model: str
    lora: bool = False


def make(argv):
    parser = transformers.HfArgumentParser([Options, transformers.TrainingArguments])
    options, args = parser.parse_args_into_dataclasses(argv)
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    if options.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    return transformers.Trainer(model, args, train_dataset=DATA, eval_dataset=DATA[:4])


def main(argv):
    trainer = make(argv)
    out = trainer.args.output_dir
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    trainer.save_model(f"{out}/final")
    results = {"losses": losses_of(trainer), "norms": losses_of(trainer, "grad_norm")}
    results["evaluations"] = [before, *losses_of(trainer, "eval_loss")]
    results["best"] = trainer.evaluate()["eval_loss"]
    resumed = make(argv)
    resumed.train(resume_from_checkpoint=f"{out}/checkpoint-2")
    report(out, trainer.model_wrapped, resumed=losses_of(resumed), **results)


if __name__ == "__main__":
    main(sys.argv[1:])
