"""Decode through the model's own `generate`, which keeps its state. The draws and the stops are still ours."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from litpolicy.lm.engine import Engine
from litpolicy.lm.sampling.drafts import Draft, TokenChooser


def generate(engine: Engine, drafts: Sequence[Draft], chooser: TokenChooser) -> None:
    """Write drafts to their ends. Their prompts must be of one length, since not every model ignores padding."""
    from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

    def live() -> dict[Draft, int]:
        return {draft: row for row, draft in enumerate(drafts) if not draft.is_finished}

    def choose(ids: Tensor, logits: Tensor) -> Tensor:
        chooser.choose(logits, live())
        return torch.zeros_like(logits).scatter_(1, ids.new_tensor([draft.ids[-1:] for draft in drafts]), 1.0)

    def finished(ids: Tensor, *_: object, **__: object) -> Tensor:
        return torch.full((len(ids),), not live(), device=ids.device)

    model: Any = engine.plain()  # transformers' types do not know that it can generate
    ids = torch.tensor([draft.prompt for draft in drafts])
    limit = max(draft.limit for draft in drafts)
    base = engine.base
    # Whatever a call leaves unset is inherited from the model's own config, so that is put aside.
    own = base.generation_config
    base.generation_config = GenerationConfig()
    try:
        while live():
            # Past the switching point of a LongRoPE, the cached keys are void, so it starts again from all the tokens.
            before_switch = engine.switching_point + 1 - ids.shape[1]
            steps = int(min(limit, before_switch)) if before_switch > 0 else limit
            with engine.stock_inputs(ids) as given:
                written = model.generate(
                    **given,
                    attention_mask=torch.ones_like(given["input_ids"]),
                    generation_config=GenerationConfig(max_new_tokens=steps, do_sample=False, use_cache=True),
                    logits_processor=LogitsProcessorList([choose]),
                    stopping_criteria=StoppingCriteriaList([finished]),
                )
            ids = torch.cat([ids, written[:, ids.shape[1] :].cpu()], 1)
    finally:
        base.generation_config = own
