"""Rows with pictures, from a file in any layout to tokens."""

import base64
import io
import json
import random
import shutil
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from litpolicy.data.pictures import downloads, loading
from litpolicy.data.readers import records
from litpolicy.data.text.encoders import Demonstrations, Prompts
from litpolicy.data.text.pairs.encoder import Pairs
from litpolicy.data.text.splits.request import RowRequest
from litpolicy.data.text.tokens import LengthLimit
from litpolicy.datamodules import TextData
from litpolicy.errors import UsageError
from litpolicy.lm.model import LanguageModel, ModelSettings
from litpolicy.lm.pictures.picture import FIRST_PICTURE_TOKEN, Picture
from litpolicy.lm.tokenising import Example
from litpolicy.runtime.messages import Warnings
from support.lm.pictures import noise, save_picture_model
from support.models import chat, write_rows

PLACE = {"type": "image"}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"name": "look", "arguments": {}}]}


@pytest.fixture(scope="module")
def tokeniser():
    folder = Path(save_picture_model()).absolute()
    return LanguageModel(ModelSettings(str(folder)), Warnings()).tokeniser


def png(seed, size=(24, 16)):
    file = io.BytesIO()
    noise(seed, size).save(file, "PNG")
    return file.getvalue()


def saved(seed, folder="."):
    Path(folder, "pictures").mkdir(parents=True, exist_ok=True)
    Path(folder, f"pictures/{seed}.png").write_bytes(png(seed))
    return f"pictures/{seed}.png"


def encoded(seed):
    return base64.b64encode(png(seed)).decode()


def picture(seed):
    return Picture.read(png(seed))


def text(words):
    return {"type": "text", "text": words}


def prepared(rows, reading="rows", encoder=None, **settings):
    data = TextData(write_rows(rows) if isinstance(rows, list) else rows, val_fraction=0, test_fraction=0, **settings)
    data.prepare(encoder, RowRequest(reading))
    data.check_for_training()
    return data.text_splits


def examples(*arguments, **settings):
    return prepared(*arguments, **settings).all_examples("predict")


def sequences(splits):
    rows = splits.token_rows("train", splits.file_rows("train").argsort())
    return [[(tokens.ids.tolist(), tokens.is_target.tolist()) for tokens in row.sequences] for row in rows]


def refusal(*arguments, **settings):
    with pytest.raises(UsageError) as error:
        prepared(*arguments, **settings)
    return str(error.value)


# Layouts. Each takes rows of the seeds of some pictures, the words before and after those, and an answer.


def with_parts(rows, part, column=None):
    return [
        {"messages": chat([*[text(before)] * bool(before), *map(part, seeds), text(after)], [text(answer)])}
        | ({"images": list(map(column, seeds))} if column else {})
        for seeds, before, after, answer in rows
    ]


def llava(rows):
    found = []
    for seeds, before, after, answer in rows:
        asked = before + "<image>\n" * len(seeds) + after
        files = [saved(seed, "data").replace("/", "\\") for seed in seeds]
        turns = [{"from": "human", "value": asked}, {"from": "gpt", "value": answer}]
        found.append({"conversations": turns} | ({"image": files if files[1:] else files[0]} if files else {}))
    return write_rows(found, "data/rows.json")


def plain(rows, cell):
    return [
        {"Question": before + "<image>" * len(seeds) * bool(before) + after, "answer": answer, "img": cell(seeds)}
        for seeds, before, after, answer in rows
    ]


def csv(rows):
    pd.DataFrame(plain(rows, lambda seeds: json.dumps(list(map(saved, seeds))) if seeds else "")).to_csv("rows.csv")
    return "rows.csv"


def dataset(rows):
    table = datasets.Dataset.from_list(
        with_parts(rows, lambda _: PLACE, lambda seed: {"bytes": png(seed), "path": "a"})
    )
    return table.cast_column("images", datasets.List(datasets.Image()))


def parquet(rows):
    dataset(rows).to_parquet("rows.parquet")
    return "rows.parquet"


def arrow(rows):
    dataset(rows).save_to_disk("saved")
    return "saved"


def openai(seed):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(seed)}", "detail": "low"}}


def anthropic(seed):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(seed)}}


LAYOUTS = {
    "trl": lambda rows: with_parts(rows, lambda _: PLACE, saved),
    "in the parts": lambda rows: with_parts(
        rows, lambda seed: PLACE | {"image": Path(saved(seed)).absolute().as_uri()}
    ),
    "in both": lambda rows: with_parts(rows, lambda seed: PLACE | {"path": saved(seed)}, saved),
    "llava": llava,
    "openai": lambda rows: with_parts(rows, openai),
    "responses": lambda rows: with_parts(rows, lambda seed: {"type": "input_image", "image_url": saved(seed)}),
    "anthropic": lambda rows: with_parts(rows, anthropic),
    "base64": lambda rows: plain(rows, lambda seeds: list(map(encoded, seeds))),
    "csv": csv,
    "frame": lambda rows: pd.DataFrame(plain(rows, lambda seeds: list(map(noise, seeds)))),
    "dataset": dataset,
    "parquet": parquet,
    "arrow": arrow,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_tokens(layout, tokeniser):
    rng = random.Random(0)
    rows = [
        (rng.choices(range(5), k=count), rng.choice(["", "see "]), f"is {number} even?", rng.choice(["yes", "no"]))
        for number, count in enumerate([0, 1, 2, *rng.choices(range(4), k=7)])
    ]
    held = [picture(seed) for seed in range(5)]
    expected = []
    for seeds, before, after, answer in rows:
        turns = chat(before + "".join(held[seed].mark for seed in seeds) + after, answer)
        (tokens,) = tokeniser.demonstration(Example(turns[:1], turns[1:]))
        expected.append([(tokens.ids.tolist(), tokens.is_target.tolist())])
    del held, tokens
    splits = prepared(LAYOUTS[layout](rows), encoder=Demonstrations(tokeniser, 1024))
    assert sequences(splits) == expected
    assert not {"image", "images", "img"} & set(splits.account().unread)
    for example, (seeds, *_) in zip(splits.all_examples("predict"), rows, strict=True):
        assert [one.open().tobytes() for one in example.pictures] == [noise(seed).tobytes() for seed in seeds]
        assert not any(sign in repr(example.columns) for sign in ("png", "PNG", "iVBOR", "PIL"))


def test_a_string_prompt_is_a_chat_in_all_rows_of_a_source_with_pictures_and_in_no_other():
    rows = [{"prompt": f"say {number}", "completion": "no"} for number in range(2001)]
    assert examples(rows[:2])[0].prompt == "say 0"
    rows[-1]["image"] = saved(0)
    found = examples(rows)
    assert (found[0].prompt, found[-1].prompt) == (chat("say 0"), chat(f"{picture(0).mark}say 2000"))
    assert examples(rows[-2:], ignore=["image"])[1].prompt == "say 2000"


def test_a_picture_may_be_the_whole_prompt_or_have_any_column():
    expected = [(chat(picture(0).mark), chat("", "a red cat")[1:])]
    for row, columns in (({"photo": saved(0)}, {}), ({"scan": saved(0)}, {"images": "scan"})):
        found = examples([row | {"caption": "a red cat"}], columns=columns)
        assert [(example.prompt, example.completion) for example in found] == expected
    assert "data.columns.images names scan" in refusal([{"text": "a"}], columns={"images": "scan"})
    assert "data.columns.images" in refusal([{"prompt": "a", "photo": saved(0), "figure": saved(1)}])


def test_a_question_beside_a_picture_is_never_left_out():
    (example,) = examples([{"image": saved(0), "input": "How many cats?", "output": "2"}])
    assert example.prompt == chat(f"{picture(0).mark}How many cats?")
    for question in ("图中有几只猫", "Count?"):
        with pytest.raises(UsageError, match=r"--data\.columns\.instruction"):
            examples([{"image": saved(0), "q": question, "output": "2"}])


def test_a_picture_in_a_format_that_is_not_read_is_refused():
    Path("a.svg").write_text("<svg/>")
    with pytest.raises(UsageError, match="none of the formats"):
        examples([{"image": "a.svg", "prompt": "what is it?", "completion": "a cat"}])


def test_a_run_that_was_split_without_its_pictures_is_not_split_anew_with_them():
    file = write_rows(
        [{"image": saved(seed), "prompt": f"what is {seed}?", "completion": "a cat"} for seed in range(3)]
    )
    with pytest.raises(UsageError, match=r"data\.ignore"):
        TextData(file).prepare(None, RowRequest(split_version=1)).size("test")
    assert TextData(file).prepare(None, RowRequest(split_version=1)).size("predict") == 3
    assert TextData(file, ignore=["image"]).prepare(None, RowRequest(split_version=1)).size("train")


def test_a_path_is_found_as_other_systems_write_it():
    Path("my pictures").mkdir()
    Path("my pictures/gr\u00fcn.png").write_bytes(png(0))
    paths = ['"my pictures\\gr\u00fcn.png"', " ./my pictures/gru\u0308n.png ", "['my pictures/gr\u00fcn.png']"]
    found = examples([{"prompt": "a", "image": path} for path in paths], "prompts")
    assert [example.pictures for example in found] == [[picture(0)]] * 3


def test_a_tools_result_has_pictures():
    results = [
        {"role": "tool", "content": [text("here "), PLACE]},
        {"role": "user", "content": [{"type": "tool_result", "content": [text("here "), anthropic(1)]}]},
    ]
    rows = [
        {"messages": [*chat("<image>\nwhat?"), CALL, result, *chat("", "a cat")[1:]], "images": files}
        for result, files in zip(results, ([saved(0), saved(1)], [saved(0)]), strict=True)
    ]
    for example in examples(rows):
        assert example.pictures == [picture(0), picture(1)]
        assert example.prompt[2] == {"role": "tool", "content": f"here {picture(1).mark}"}


def test_each_layout_of_pairs_gives_the_same_tokens(tokeniser):
    asked = chat([PLACE, text("what?")])
    good, bad = chat("", "a cat")[1:], chat("", "a dog")[1:]
    layouts = [
        [{"prompt": asked, "chosen": good, "rejected": bad}],
        [{"chosen": asked + good, "rejected": asked + bad}],
        [{"question": "what?", "chosen": "a cat", "rejected": "a dog"}],
        [{"prompt": "what?", "answers": ["a cat", "a dog"], "scores": [2, 1]}],
        [{"prompt": "what?", "response": "a cat", "score": 2}, {"prompt": "what?", "response": "a dog", "score": 1}],
    ]
    found = []
    for layout in layouts:
        Path("data").mkdir(exist_ok=True)
        rows = []
        for seed in range(2):
            for number, row in enumerate(layout):  # each row has its own copy of the picture
                Path(f"data/{seed}-{number}.png").write_bytes(png(seed))
                rows.append(row | {"image": f"{seed}-{number}.png"})
        found.append(sequences(prepared(write_rows(rows, "data/rows.jsonl"), "pairs", Pairs(tokeniser, 1024))))
    assert all(other == found[0] for other in found)
    assert [picture(seed).token in ids for seed in range(2) for ids, _ in found[0][seed]] == [True] * 4


# Bad input


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "<image><image>a", "image": "good.png"}, "2 placeholders for 1 picture."),
        ({"prompt": "<image>a", "images": ["good.png"] * 2}, "1 placeholder for 2 pictures"),
        ({"prompt": "What is <image>?"}, "1 placeholder for 0 pictures. data.columns.images"),
        ({"messages": chat([PLACE])}, "1 placeholder for 0 pictures"),
        ({"messages": chat([anthropic(1)]), "image": "good.png"}, "0 placeholders for 1 picture"),
        ({"messages": chat("a", [PLACE]), "image": "good.png"}, "an assistant's turn has a picture"),
        ({"messages": chat("a", [anthropic(1)])}, "an assistant's turn has a picture"),
        ({"prompt": "a", "completion": "<image>", "image": "good.png"}, "an assistant's turn has a picture"),
        ({"prompt": "a", "image": "gone.png"}, "gone.png does not exist"),
        ({"prompt": "a", "image": "good"}, "good does not exist"),
        ({"prompt": "a", "image": "a\0.png"}, "a?.png does not exist"),
        ({"prompt": "a", "image": "cut.png"}, "cut.png cannot be read"),
        ({"prompt": "a", "image": "words.png"}, "words.png is broken"),
        ({"prompt": "a", "image": "huge.ppm"}, "limit of 64,000,000 pixels"),
        ({"prompt": "a", "image": "heavy.png"}, "limit of 64 MB"),
        ({"prompt": "a", "image": "data:image/png;base64,AAAAA"}, "not valid base64"),
        ({"prompt": "a", "image": 7}, "must be a path"),
        ({"prompt": "a", "image": {"name": "good.png"}}, "under bytes, path or url"),
        ({"prompt": "a", "images": ["good.png"] * 65}, "limit of 64 pictures"),
        ({"prompt": "a", "image": "s3://bucket/a.png"}, "no http or https URL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_refused_with_its_place(row, expected):
    Path("good.png").write_bytes(png(0))
    Path("cut.png").write_bytes(png(0)[:200])
    Path("words.png").write_text("Not found")
    Path("huge.ppm").write_bytes(b"P6 9000 9000 255 ")
    with Path("heavy.png").open("wb") as file:
        file.truncate(loading.MAX_BYTES + 1)
    message = refusal([{"prompt": "a", "image": "good.png"}, row], "prompts")
    assert message.startswith("rows.jsonl, line 2: ")
    assert expected in message


def test_ignored_pictures_are_not_opened_and_their_parts_are_left_out():
    rows = [{"messages": chat([PLACE, text("a")], "b"), "images": ["gone.png"]}]
    assert examples(rows, ignore=["images"])[0].prompt == chat("a")
    assert examples([{"messages": chat([openai(0), text("a")], "b")}], ignore=["image_url"])[0].prompt == chat("a")


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv"])
def test_embedded_pictures_do_not_count_as_a_rows_text(name, monkeypatch):
    def written(row):
        return write_rows([row]) if name.endswith("l") else pd.DataFrame([row]).to_csv(name, index=False) or name

    monkeypatch.setattr(records, "MAX_ROW_CHARACTERS", 1000)
    monkeypatch.setattr(records, "_CHUNK", 300)
    row = {"prompt": "a", "completion": "b", "image": encoded(0)}
    assert examples(written(row))[0].pictures == [picture(0)]
    assert "over the limit" in refusal(written(row | {"prompt": "a" * 2500}))
    monkeypatch.setattr(records, "MAX_WITH_PICTURES", 1100)
    assert "with its pictures" in refusal(written(row))


def test_no_row_is_cut_through_a_picture(tokeniser):
    rows = [{"messages": chat("<image>a", "b", "<image>c", "d")}, {"text": "a <image> b <image> c d e"}]
    for example in examples([row | {"images": [saved(0), saved(1)]} for row in rows]):
        whole = tokeniser.pictures.expansion(example.pictures[0]).count
        counts = set()
        for limit in range(2, len(tokeniser.demonstration(example)[0].ids) + 1, 3):
            for tokens in Demonstrations(tokeniser, 1024).encode(example, LengthLimit(limit, cut=True)).sequences:
                is_picture = tokens.ids >= FIRST_PICTURE_TOKEN
                assert not tokens.is_target[is_picture].any()
                counts.add(is_picture.sum() / whole)
        assert 2 in counts <= {0, 1, 2}


# Content, and never the path


def test_splits_and_the_fingerprint_follow_a_pictures_content(tokeniser):
    def facts(rows):
        splits = prepared(rows, "prompts", Prompts(tokeniser, 1024, 4))
        return splits.describe()["fingerprint"], splits.selection.groups.tolist()

    fingerprint, groups = facts([{"prompt": "what?", "image": saved(seed)} for seed in (0, 1, 0)])
    assert groups[0] == groups[2] != groups[1]
    assert facts([{"prompt": "what?", "image": encoded(seed)} for seed in (0, 1, 0)]) == (fingerprint, groups)
    assert facts([{"prompt": "what?", "image": encoded(seed)} for seed in (0, 2, 0)])[0] != fingerprint


def test_the_cache_notices_pictures_that_change_move_or_vanish(tokeniser, monkeypatch):
    def tokens(folder):
        monkeypatch.chdir(folder)
        (row,) = prepared("rows.jsonl", encoder=Demonstrations(tokeniser, 1024)).token_rows("train", [0])
        return [one.open().tobytes() for one in row.sequences[0].pictures]

    first, second = Path("first").absolute(), Path("second").absolute()
    write_rows([{"prompt": "a", "completion": "b", "image": saved(0, first)}], first / "rows.jsonl")
    assert tokens(first) == [noise(0).tobytes()]
    with monkeypatch.context() as patch:
        patch.setattr(Picture, "read", None)
        assert tokens(first) == [noise(0).tobytes()]
    (first / "pictures/0.png").write_bytes(png(1))
    assert tokens(first) == [noise(1).tobytes()]
    shutil.move(first, second)
    assert tokens(second) == [noise(1).tobytes()]
    (second / "pictures/0.png").unlink()
    assert "line 1: the picture" in refusal("rows.jsonl")


def test_a_table_in_memory_is_cached_by_what_its_pictures_show():
    image = noise(0)
    frame = pd.DataFrame([{"prompt": "a", "completion": "b", "image": image}])
    assert examples(frame)[0].pictures == [picture(0)]
    image.paste(noise(1))
    assert examples(frame)[0].pictures == [picture(1)]


def test_embedded_pictures_are_not_copied_out_of_the_cache():
    file = io.BytesIO()
    Image.new("RGB", (600, 600)).save(file, "BMP")
    contents = [file.getvalue()[:-1] + bytes([number]) for number in range(48)]
    pd.DataFrame({"prompt": "a", "completion": "b", "image": contents}).to_parquet("rows.parquet")
    tracemalloc.start()
    try:
        found = examples("rows.parquet")
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    size = sum(map(len, contents))
    assert (held < size / 8, peak < size * 0.7) == (True, True)
    assert [np.asarray(example.pictures[0].open())[0, -1, 0] for example in found[::47]] == [0, 47]


# URLs


@pytest.fixture
def server(monkeypatch):
    """The address of a server of pictures, and the paths that it has been asked for."""
    asked = []
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            asked.append(path)
            onward = {"/moved": "/0.png", "/ring": "/ring", "/local": "file:///a.png"}.get(path)
            self.send_response(302 if onward else 404 if path == "/gone" else 200)
            self.send_header("Location", onward or "")
            self.end_headers()
            try:
                self.wfile.write(png(0))
                while path in ("/slow", "/endless") and not over.wait(0.01):
                    self.wfile.write(bytes(1 if path == "/slow" else 1 << 16))
            except ConnectionError:
                pass

        def log_message(self, *arguments):
            pass

    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield f"http://me:secret@127.0.0.1:{running.server_port}", asked
        over.set()
        running.shutdown()


def test_a_url_is_fetched_only_if_asked_for_and_only_once(server):
    address, asked = server
    file = write_rows([{"q": words, "scan": f"{address}/moved?key=secret"} for words in "ab"])
    columns = {"prompt": "q", "images": "scan"}
    message = refusal(file, "prompts", columns=columns)
    assert ("data.fetch_images" in message, "secret" in message, asked) == (True, False, [])
    for _ in range(2):
        found = examples(file, "prompts", columns=columns, fetch_images=True)
        assert [example.pictures[0].open().tobytes() for example in found] == [noise(0).tobytes()] * 2
        assert "secret" not in repr(found)
    assert asked == ["/moved", "/0.png"]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("gone", "404"),
        ("ring", "redirected"),
        ("local", "http"),
        ("slow", "longer than"),
        ("endless", "over the limit"),
    ],
)
def test_a_url_that_gives_no_picture_is_refused(path, expected, server, monkeypatch):
    monkeypatch.setattr(loading, "MAX_BYTES", 100_000)
    monkeypatch.setattr(downloads, "SECONDS", 0.3 if path == "slow" else 30)
    message = refusal([{"prompt": "a", "image": f"{server[0]}/{path}?key=secret"}], "prompts", fetch_images=True)
    assert message.startswith("rows.jsonl, line 1: the picture http://127.0.0.1")
    assert (expected in message.partition(path)[2], "secret" in message) == (True, False)
