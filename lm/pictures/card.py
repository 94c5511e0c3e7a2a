"""The lines of a model card that take a picture through an export's processor."""

from litpolicy.runtime.types import Json

from .processor import PictureProcessor

IMPORT = "from PIL import Image, ImageOps"
LOADING = ['processor = AutoProcessor.from_pretrained("export")', "tokenizer = processor.tokenizer"]
GIVEN = "`file` is the path of a picture that comes before the text `prompt`"


def encoding_lines(processor: PictureProcessor, chat: Json | None, *, with_answer: bool = False) -> list[str]:
    """Write the code that makes `inputs` of `file` and `prompt`, and for a reward model of `answer` too.

    Args:
        chat: The variables of the chat template. None where prompts are plain strings.
    """
    lines = [
        'image = ImageOps.exif_transpose(Image.open(file)).convert("RGBA")',
        'image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")',
    ]
    side = processor.shrunk_to
    if side is not None:
        lines.append(f"image.thumbnail(({side}, {side}), reducing_gap=None)  # as in training")
    if chat is None:
        text = f"{processor.framed(processor.placeholder)!r} + prompt"
        text += " + answer + tokenizer.eos_token" if with_answer else ""
        return [*lines, f'inputs = processor(images=[[image]], text=[{text}], return_tensors="pt")']
    lines.append('parts = [{"type": "image", "image": image}, {"type": "text", "text": prompt}]')
    lines.append('messages = [{"role": "user", "content": parts}]')
    if with_answer:
        lines.append('messages.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})')
    options = "" if with_answer else "add_generation_prompt=True, "
    options += 'tokenize=True, return_dict=True, return_tensors="pt"' + (f", **{chat!r}" if chat else "")
    return [*lines, f"inputs = processor.apply_chat_template(messages, {options})"]
