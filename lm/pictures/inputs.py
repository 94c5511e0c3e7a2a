"""Hand a model a sequence with pictures: within a prefix tree, or in rows as its own forward takes them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from litpolicy.runtime.types import Json

from .features import PictureEncoder
from .picture import FIRST_PICTURE_TOKEN, pictures_among
from .processor import Expansion, PictureProcessor
from .towers import trained_tower_weights

# In these, a picture does nothing but take the place of some embeddings. Others also feed it to later layers, and a
# comparison in bf16 might not show that, so names decide.
PACKED_TYPES = ("idefics3", "smolvlm", "llava", "gemma3", "qwen2_vl", "qwen2_5_vl", "qwen3_5", "qwen3_5_moe")
BOTH_WAYS_TYPES = ("gemma3",)  # whose attention within a picture is not causal


# Trees


@contextmanager
def embedding_pictures(model: Any, encoder: PictureEncoder, ids: Tensor, fresh: Tensor | None) -> Iterator[None]:
    """Have a model's embedding layer put pictures in their places in a tree.

    The tower then runs within the model's forward, which is when the weights of a sharded one are whole.

    Args:
        ids: (length,), on the CPU. A tree never branches within a picture, so each is whole wherever it occurs.
        fresh: The places that the model runs on, if not all.
    """
    row_of = torch.arange(len(ids))
    if fresh is not None:
        row_of = torch.full_like(ids, -1).index_copy(0, fresh.cpu(), torch.arange(len(fresh)))

    def hook(layer: nn.Module, arguments: object, embedded: Tensor) -> Tensor:
        device = embedded.device
        rows = []
        vectors = []
        for picture in pictures_among(ids[row_of >= 0].numpy()):
            features = encoder.features(model, picture, device)
            own_rows = row_of[ids == picture.token]
            which = torch.arange(len(own_rows)) % len(features)
            rows.append(own_rows[own_rows >= 0])
            vectors.append(features[which[own_rows >= 0].to(device)])
        if not rows:
            return embedded
        return embedded.index_copy(1, torch.cat(rows).to(device), torch.cat(vectors)[None].to(embedded.dtype))

    with model.get_input_embeddings().register_forward_hook(hook):
        yield


@contextmanager
def reaching_the_tower(model: Any) -> Iterator[None]:
    """Give a trained tower a gradient, if only of zero. Sharded processes must all have one for the same weights."""

    def hook(layer: nn.Module, arguments: object, embedded: Tensor) -> Tensor:
        for weight in trained_tower_weights(model):
            embedded = embedded + 0 * weight.flatten()[0]
        return embedded

    with model.get_input_embeddings().register_forward_hook(hook):
        yield


def reach(ids: Tensor) -> Tensor:
    """Find the last place that each token sees where pictures are seen whole: (length,) -> (length,)."""
    _, lengths = ids.unique_consecutive(return_counts=True)
    ends = (lengths.cumsum(0) - 1).repeat_interleave(lengths)
    return torch.where(ids >= FIRST_PICTURE_TOKEN, ends, torch.arange(len(ids)))


def positions_in_3d(model: Any, processor: PictureProcessor, ids: Tensor, depth: Tensor, end: Tensor) -> Tensor:
    """Give a tree's tokens their positions in time, height and width, as Qwen's models do: (3, length).

    A picture takes as many positions as its longer side has tokens, so all that follows it moves forward.
    """
    positions = depth.repeat(3, 1)
    for picture in pictures_among(ids.numpy()):
        expansion = processor.expansion(picture)
        offsets = _offsets(model, expansion)
        for start in (ids == picture.token).nonzero()[:: expansion.count, 0].tolist():
            after = start + expansion.count
            positions[:, start:after] += offsets - torch.arange(expansion.count)
            positions[:, after : end[start]] -= _positions_saved(offsets)
    return positions


def position_after(model: Any, processor: PictureProcessor, prompt: Sequence[int]) -> int:
    """Return the position of the token that follows a prompt, in a model with positions in three dimensions."""
    position = len(prompt)
    for picture in pictures_among(prompt):
        expansion = processor.expansion(picture)
        position -= prompt.count(picture.token) // expansion.count * _positions_saved(_offsets(model, expansion))
    return position


def _offsets(model: Any, expansion: Expansion) -> Tensor:
    """Ask the model for the positions of a picture that starts at 0: (3, tokens)."""
    ids = torch.tensor([expansion.ids])
    flags = dict.fromkeys(expansion.type_names, torch.ones_like(ids))
    positions: Tensor = model.base_model.get_rope_index(ids, image_grid_thw=expansion.grid, **flags)[0]
    return positions[:, 0]


def _positions_saved(offsets: Tensor) -> int:
    return offsets.shape[1] - int(offsets.max()) - 1


# Rows


@contextmanager
def stock_inputs(model: Any, processor: PictureProcessor, ids: Tensor, device: torch.device) -> Iterator[Json]:
    """Yield what the model's processor would make of rows of tokens, (rows, length), for a forward or `generate`.

    A model may have sampled its placeholder token, and would then count that as part of a picture. So such a token is
    hidden from all but the embedding layer.
    """
    is_picture = ids >= FIRST_PICTURE_TOKEN
    is_sampled = (ids == processor.token_id).to(device)
    by_token = {picture.token: picture for picture in pictures_among(ids.flatten().numpy())}
    pictures = []
    for token, length in zip(*ids[is_picture].unique_consecutive(return_counts=True), strict=True):
        picture = by_token[int(token)]
        pictures += [picture] * (int(length) // processor.expansion(picture).count)
    inputs = processor.tower_inputs(pictures)
    inputs |= dict.fromkeys(processor.expansion(pictures[0]).type_names, is_picture.long())
    inputs["input_ids"] = ids.masked_fill(ids == processor.token_id, 0).masked_fill(is_picture, processor.token_id)

    def hook(layer: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if arguments[0].shape != is_sampled.shape:
            return arguments
        return arguments[0].masked_fill(is_sampled, processor.token_id), *arguments[1:]

    with model.get_input_embeddings().register_forward_pre_hook(hook):
        yield {name: value.to(device) for name, value in inputs.items()}
