"""How much of a young adapter reaches the sampler in bf16.

python benchmarks/run.py adapter_share

It trains a LoRA of rank 128 on SmolLM2-135M at 2e-5. After 1, 3 and 10 updates, the change that the adapter makes to
the sampler's logits in bf16 is projected on the change that it makes to the stock model's in fp32. The whole is 100%.
It uses a GPU if there is one.
"""

import copy
from contextlib import contextmanager

import torch
from lightning.pytorch import Callback, Trainer, seed_everything

from litpolicy.datamodules import SQLData
from litpolicy.lightning_modules import SFT
from litpolicy.lm.sampling.decoders.shared_rows import SharedRowDecoder
from litpolicy.lm.sampling.drafts import Draft
from litpolicy.lm.sampling.weights import decoding_weights

from harness.workloads import SMOL

UPDATES, PROMPTS, STEPS = (1, 3, 10), 32, 24


@contextmanager
def without_adapter(model):
    ups = [weight for name, weight in model.named_parameters() if "lora_B" in name]
    kept = [weight.clone() for weight in ups]
    torch._foreach_zero_(ups)
    yield
    torch._foreach_copy_(ups, kept)


def sampler_logits(engine, prompts, answers=None):
    """(prompts, steps, vocabulary) along the given answers, or along greedy ones, and those answers."""
    drafts, logits, written = [Draft(tuple(prompt), [0] * STEPS) for prompt in prompts], [], []
    with torch.autocast(engine.device.type, torch.bfloat16, cache_enabled=False), decoding_weights(engine):

        def note(found, row_of):
            logits.append(found[[row_of[draft] for draft in drafts]])

        decoder = SharedRowDecoder(engine, STEPS, 10**6, 4096)
        note(*decoder.admit(drafts, len(drafts)))
        for step in range(STEPS - 1):
            written.append(answers[step] if answers else logits[-1].argmax(1).tolist())
            for draft, token in zip(drafts, written[-1], strict=True):
                draft.ids.append(token)
            note(*decoder.step(drafts))
    return torch.stack(logits, 1).float(), written


def stock_logits(model, prompts, answers):
    rows = ([*prompt, *answer] for prompt, answer in zip(prompts, zip(*answers, strict=True), strict=True))
    return torch.cat([model(torch.tensor([row], device=model.device), logits_to_keep=STEPS).logits for row in rows])


class Measure(Callback):
    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *arguments):
        if trainer.global_step not in UPDATES:
            return
        examples = module.data.text_splits.examples("val", list(range(PROMPTS)))
        prompts = sorted({tuple(module.lm.tokeniser.prompt(example)) for example in examples})
        exact_model = copy.deepcopy(module.lm.engine.plain()).float()
        for layer in exact_model.modules():
            vars(layer).pop("forward", None)  # none of our fused layers
        adapted, answers = sampler_logits(module.lm.engine, prompts)
        exact = stock_logits(exact_model, prompts, answers)
        with without_adapter(module.model), without_adapter(exact_model):
            change = adapted - sampler_logits(module.lm.engine, prompts, answers)[0]
            exact -= stock_logits(exact_model, prompts, answers)
        change, exact = (x - x.mean(-1, keepdim=True) for x in (change, exact))  # a shift changes no probability
        share = (change * exact).sum() / exact.square().sum()
        print(f"After {trainer.global_step:2} updates the sampler has {share:.1%} of the adapter.", flush=True)


def main():
    seed_everything(42)
    model = SFT(SMOL, lora={"r": 128, "alpha": 256}, lr=2e-5, lr_decay="constant", evaluate_before=False)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    trainer = Trainer(max_steps=max(UPDATES), devices=1, precision="bf16-mixed", callbacks=[Measure()], **quiet)
    trainer.fit(model, datamodule=SQLData(batch_size=8))


if __name__ == "__main__":
    main()
