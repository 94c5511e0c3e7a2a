"""Pictures in the tokeniser, the engine and the sampler, against each family's own processor and forward."""

import gc
import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

from litpolicy.errors import UsageError
from litpolicy.lm.memory.pictures import TowerLoad
from litpolicy.lm.model import LanguageModel, ModelSettings
from litpolicy.lm.packing import Tokens, distinct_tokens
from litpolicy.lm.pictures import picture as picture_module
from litpolicy.lm.pictures.features import PictureEncoder
from litpolicy.lm.pictures.picture import FIRST_PICTURE_TOKEN, Picture, as_parts, pictures_in
from litpolicy.lm.pictures.settings import load_processor
from litpolicy.lm.sampling.draws import Sampling
from litpolicy.lm.sampling.requests import Request, Stops
from litpolicy.lm.self_check import check_passes
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.messages import Warnings
from support.lm.engines import stock
from support.lm.pictures import FAMILIES, SLOW_FAMILIES, noise, save_picture_model
from support.models import chat, save_model

A, B, TALL = Picture.read(noise(0)), Picture.read(noise(1)), Picture.read(noise(2, (16, 40)))
QUESTIONS = (
    f"{A.mark}what is it?",
    f"{B.mark}what is it?",
    f"{A.mark}is it red?",
    f"is {TALL.mark} like {A.mark}{A.mark} or not?",
    "no picture",
)


def load(family, **settings):
    lm = LanguageModel(ModelSettings(save_picture_model(family), **settings), Warnings())
    lm.pictures.is_expected = True
    lm.load(torch.float32, seed=0)
    for name, weight in lm.network.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    check_passes(lm.engine)
    return lm


def processed(lm, messages):
    """What the model's own processor makes of a prompt."""
    processor = load_processor(lm.source.config, lm.source.tokenizer, lm.pictures.processor.files)
    parts = [{**message, "content": as_parts(message["content"])} for message in messages]
    text = lm.source.tokenizer.apply_chat_template(parts, add_generation_prompt=True, tokenize=False)
    images = [picture.open() for message in messages for picture in pictures_in(message["content"])]
    return processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")


def plain_log_probs(model, inputs, answer):
    given = {}
    for name, value in inputs.items():
        added = {"input_ids": answer, "attention_mask": [1] * len(answer)}.get(name, [0] * len(answer))
        is_by_token = name.endswith(("_ids", "attention_mask")) and not name.startswith("pixel")
        given[name] = torch.cat([value, torch.tensor([added])], 1) if is_by_token else value
    logits = model(**given).logits[0, -len(answer) - 1 : -1]
    return logits.log_softmax(-1)[range(len(answer)), answer]


@pytest.fixture
def encoded(monkeypatch):
    """The pictures that a tower has been run on."""
    seen, encode = [], PictureEncoder._encode
    monkeypatch.setattr(PictureEncoder, "_encode", lambda *given: seen.append(given[2]) or encode(*given))
    return seen


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {"train_towers": True}) for family in (*FAMILIES, *SLOW_FAMILIES)),
        *((family, {"lora": {"r": 2}, "max_tokens_per_pass": 64}) for family in FAMILIES),
        ("idefics3", {"lora": {"r": 2}, "train_towers": True, "gradient_checkpointing": True}),
    ],
)
def test_loss_and_gradient_are_those_of_the_plain_forward(family, settings):
    lm = load(family, **settings)
    assert lm.engine.packs_pictures == (family in FAMILIES), lm.engine.disabled
    model = stock(lm.engine)
    sequences, expected = [], []
    for question in QUESTIONS:
        prompt, inputs = lm.tokeniser.prompt(Example(chat(question))), processed(lm, chat(question))
        assert lm.tokeniser.stock_ids(prompt) == inputs["input_ids"][0].tolist()
        for answer in ([40, 41, 42], [40, 50]):
            sequences.append(Tokens.of(prompt, answer))
            expected.append(plain_log_probs(model, inputs, answer))
    count = sum(map(len, expected))
    (-torch.cat(expected).sum() / count).backward()
    for inputs in lm.passes(sequences):
        found = lm.score(inputs).log_probs
        torch.testing.assert_close(found, torch.cat([expected[i] for i in inputs.sequences]), atol=1e-5, rtol=0)
        (-found.sum() / count).backward()
    assert (expected[0] - expected[2]).abs().max() > 1e-3  # the picture matters
    with_gradient = []
    for (name, ours), theirs in zip(lm.network.named_parameters(), model.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if ours.grad is not None:
            torch.testing.assert_close(ours.grad.to_dense(), theirs.grad, atol=1e-5, rtol=0)
            with_gradient.append(name)
    assert any("vis" in name for name in with_gradient) == ("train_towers" in settings)


@pytest.mark.parametrize("family", [*FAMILIES, *SLOW_FAMILIES])
def test_greedy_answers_are_those_of_generate_in_every_turn(family, encoded):
    lm = load(family)
    model = stock(lm.engine).eval()
    encoded.clear()
    chats = [chat(question) for question in QUESTIONS]
    with lm.writing(Stops(6, [], []), Sampling(), in_turns=True) as write:
        for _ in range(2):
            answers = write([Request(lm.tokeniser.prompt(Example(messages))) for messages in chats])
            for messages, answer in zip(chats, answers, strict=True):
                config = transformers.GenerationConfig(max_new_tokens=6, min_new_tokens=0, eos_token_id=10**6)
                inputs = processed(lm, messages)
                assert answer.ids == model.generate(**inputs, generation_config=config)[0, -6:].tolist()
                if lm.pictures.processor.token_id not in answer.ids:
                    assert answer.log_probs == pytest.approx(
                        plain_log_probs(model, inputs, answer.ids).tolist(), abs=1e-5
                    )
            chats = [[*messages, *chat("", "yes", f"and {B.mark}?")[1:]] for messages in chats]
    if family in FAMILIES:
        assert lm.engine.decodes, lm.engine.disabled
        assert sorted(map(repr, encoded)) == sorted(map(repr, (A, B, TALL)))


@pytest.mark.parametrize("family", FAMILIES)
def test_rows_that_differ_in_their_picture_share_nothing_after_it(family):
    lm = load(family)
    first, second = (Tokens.of(lm.tokeniser.prompt(Example(chat(text))), [40, 41]) for text in QUESTIONS[:2])
    assert lm.tokeniser.stock_ids(first.ids) == lm.tokeniser.stock_ids(second.ids)
    before = int(np.argmax(first.ids >= FIRST_PICTURE_TOKEN))
    assert distinct_tokens([first, second]) == 2 * len(first.ids) - before
    (inputs,) = lm.passes([first, second, first])
    assert inputs.ids.numel() == 2 * (len(first.ids) - 1) - before


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_group_has_its_picture_encoded_once(encoded, is_trained):
    lm = load("idefics3", train_towers=is_trained)
    prompt = lm.tokeniser.prompt(Example(chat(QUESTIONS[0])))
    encoded.clear()
    with lm.writing(Stops(4, [], []), Sampling()) as write:
        answers = write([Request(prompt, seed) for seed in range(8)])
    assert encoded == [A]
    for inputs in lm.passes([Tokens.of(prompt, answer.ids) for answer in answers]):
        lm.score(inputs).log_probs.sum().backward()
    assert encoded == [A] * (1 + is_trained)  # a trained tower needs a gradient


def test_the_cache_of_features_keeps_to_its_size(encoded):
    lm = load("llava")
    lm.pictures.capacity = 2 * lm.pictures.features(lm.network, A, torch.device("cpu")).nbytes
    encoded.clear()
    for picture in (B, A, TALL, A, B):
        lm.pictures.features(lm.network, picture, torch.device("cpu"))
    assert encoded == [B, TALL, B]


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_a_sampled_placeholder_is_an_ordinary_token_on_both_paths(family):
    lm = load(family)
    tokens = Tokens.of(lm.tokeniser.prompt(Example(chat(QUESTIONS[0]))), [40, lm.pictures.processor.token_id, 41, 42])
    packed = lm.score(*lm.passes([tokens])).log_probs
    lm.engine.disable("packs_pictures", "a test")
    (inputs,) = lm.passes([tokens])
    assert inputs.mask is not None
    torch.testing.assert_close(lm.score(inputs).log_probs, packed, atol=1e-5, rtol=0)


def test_a_wrong_fast_path_is_caught(monkeypatch):
    monkeypatch.setattr("litpolicy.lm.pictures.inputs.BOTH_WAYS_TYPES", ())
    assert "packs_pictures" in load("gemma3").engine.disabled


@pytest.mark.parametrize(
    ("family", "side", "tokens"),
    [("idefics3", None, 20), ("idefics3", 16, 4), ("idefics3", 8, 1), ("qwen2_5_vl", None, 48), ("qwen2_5_vl", 32, 12)],
)
def test_the_export_keeps_the_limit_on_a_pictures_size(family, side, tokens):
    lm = load(family)
    lm.limit_pictures(side)
    picture = Picture.read(noise(3, (64, 48)))
    prompt = lm.tokeniser.prompt(Example(chat(picture.mark)))
    assert prompt.count(picture.token) == tokens
    found = lm.score(*lm.passes([Tokens.of(prompt, [40])])).log_probs
    lm.save(Path("export"), Stops(4, [0], []), algorithm="SFT", merge_lora=False)
    again = LanguageModel.from_pretrained("export")
    assert again.tokeniser.prompt(Example(chat(picture.mark))) == prompt
    if family == "idefics3":
        processor = transformers.AutoProcessor.from_pretrained("export")
        messages = [{"role": "user", "content": [{"type": "image", "image": picture.open()}]}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        model = transformers.AutoModelForImageTextToText.from_pretrained("export")
        expected = plain_log_probs(model, processor.apply_chat_template(messages, **options), [40])
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_a_template_of_text_alone_and_a_plain_prompt_get_the_picture_in_the_text():
    folder = save_picture_model("qwen2_5_vl")
    tokeniser = LanguageModel(ModelSettings(folder, chat_template="chatml_tools"), Warnings()).tokeniser
    shown = f"see <|vision_start|>{'<|image_pad|>' * 6}<|vision_end|> now"
    assert shown in tokeniser.decode(tokeniser.prompt(Example(chat(f"see {A.mark} now"))))
    assert tokeniser.decode(tokeniser.prompt(Example(f"see {A.mark} now"))) == shown


def test_a_picture_that_would_not_be_shown_is_refused():
    Path("blind.jinja").write_text("{% for m in messages[1:] %}{{ m.content }}{% endfor %}")
    blind = LanguageModel(ModelSettings(save_picture_model(), chat_template="blind.jinja"), Warnings())
    with pytest.raises(UsageError, match="does not show each of these pictures"):
        blind.tokeniser.prompt(Example(chat(A.mark, "yes", "sure?")))
    with pytest.raises(UsageError, match="a model of text alone"):
        LanguageModel(ModelSettings(save_model(folder="text")), Warnings()).tokeniser.prompt(Example(chat(A.mark)))


def test_tokens_carry_their_pictures_to_another_process():
    picture = Picture.read(noise(4))
    token, sent = picture.token, pickle.dumps(Tokens.of([1, picture.token], [2]))
    del picture
    gc.collect()
    with pytest.raises(UsageError, match="does not hold"):
        Tokens.of([token], [2])
    assert pickle.loads(sent).pictures[0].open().tobytes() == noise(4).tobytes()


def saved(image, form, **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def test_a_picture_comes_out_as_a_person_sees_it():
    upright = noise(5)
    exif = Image.Exif()
    exif[0x0112] = 6
    assert Picture.read(saved(upright.rotate(90, expand=True), "PNG", exif=exif)) is Picture.read(saved(upright, "BMP"))
    palette = Image.new("P", (2, 2), 0)
    colours = [
        (saved(Image.new("RGBA", (2, 2), (0, 0, 0, 0)), "PNG"), (255, 255, 255)),
        (saved(Image.new("LA", (2, 2), (0, 128)), "PNG"), (127, 127, 127)),
        (saved(palette, "GIF", transparency=0), (255, 255, 255)),
        (saved(Image.new("L", (2, 2), 90), "PNG"), (90, 90, 90)),
        (saved(Image.new("I;16", (2, 2), 90 * 257), "PNG"), (90, 90, 90)),
        (saved(Image.new("F", (2, 2), 0.5), "TIFF"), (128, 128, 128)),
        (saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
    ]
    for file, colour in colours:
        assert Picture.read(file).open().getpixel((0, 0)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize("form", ["PNG", "JPEG", "TIFF", "WEBP"])
def test_every_orientation_is_turned_as_pillow_turns_it(form):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        file = saved(noise(5), form, exif=exif)
        assert Picture.read(file).open().tobytes() == ImageOps.exif_transpose(Image.open(io.BytesIO(file))).tobytes()


def test_a_later_stage_may_raise_the_limit_on_a_pictures_size():
    lm = load("qwen2_5_vl")
    lm.limit_pictures(16)
    lm.save(Path("export"), Stops(4, [0], []), algorithm="SFT", merge_lora=False)
    later = LanguageModel(ModelSettings("export"), Warnings())
    later.limit_pictures(32)
    assert later.pictures.processor.expansion(Picture.read(noise(3, (64, 48)))).count == 12


def test_a_bad_picture_is_named(monkeypatch):
    whole = saved(noise(6, (64, 64)), "JPEG")
    for name, content in {
        "cut.jpg": whole[: len(whole) // 2],
        "page.png": json.dumps({}).encode(),
        "ok.jpg": whole,
    }.items():
        Path(name).write_bytes(content)
    for name, words in {"cut.jpg": "cannot be read", "page.png": "is broken", "none.png": "does not exist"}.items():
        with pytest.raises(UsageError, match=f"{name} {words}"):
            Picture.read(Path(name))
    picture = Picture.read(Path("ok.jpg"))
    noise(7, (64, 64)).save("ok.jpg")
    with pytest.raises(UsageError, match="has changed"):
        picture.open()
    monkeypatch.setattr(picture_module, "MAX_PIXELS", 64 * 64 - 1)
    with pytest.raises(UsageError, match="more than the limit"):
        Picture.read(Path("ok.jpg"))


def test_a_model_without_its_tower_is_refused_where_pictures_would_meet_random_weights():
    file = Path(save_picture_model(), "model.safetensors")
    kept = {name: weight.clone() for name, weight in load_file(file).items() if "connector" not in name}
    save_file(kept, file, {"format": "pt"})
    lm = LanguageModel(ModelSettings("model"), Warnings())
    lm.load(torch.float32, seed=0)
    lm.pictures.is_expected = True
    with pytest.raises(UsageError, match=r"lack weights .*connector"):
        lm.load(torch.float32, seed=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_plan_counts_what_a_trained_tower_keeps(family):
    lm = load(family, train_towers=True)
    tokens = Tokens.of(lm.tokeniser.prompt(Example(chat(TALL.mark))), [40])
    weights = {weight.untyped_storage().data_ptr() for weight in lm.network.parameters()}
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() // 4
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        features = lm.pictures.features(lm.network, TALL, torch.device("cpu"))
    assert features.requires_grad
    planned = TowerLoad.of(lm.source.config, [[tokens]]).kept_numbers(1000, recomputes=False)
    # A tower of one narrow layer keeps nearly as much again of its pixels and in its projector.
    assert planned <= sum(size for place, size in kept.items() if place not in weights) <= 3 * planned
