"""A loop on `Accelerator`, which saves its state half-way and then repeats the second half."""

import sys

import torch
import transformers
from accelerate import Accelerator
from common import DATA, report


def main(source, out):
    accelerator = Accelerator(gradient_accumulation_steps=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    # accelerate would turn it into DeepSpeed's Adam.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    ranks = accelerator.num_processes
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8 ** (step // ranks))
    loader = torch.utils.data.DataLoader(DATA, batch_size=4 // ranks)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)

    def epoch():
        losses = []
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            losses.append(accelerator.gather(loss.detach()).mean().item())
        return losses

    first = epoch()
    accelerator.save_state(f"{out}/state")
    accelerator.wait_for_everyone()
    second = epoch()
    accelerator.load_state(f"{out}/state")
    again = epoch()
    accelerator.unwrap_model(model).save_pretrained(
        f"{out}/final",
        is_main_process=accelerator.is_main_process,
        state_dict=accelerator.get_state_dict(model),
    )
    report(out, model, losses=first + second, resumed=first + again)


if __name__ == "__main__":
    main(*sys.argv[1:])
