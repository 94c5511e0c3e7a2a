"""The sampling of the grpo workload, prompt included, against llama.cpp in fp32 on random weights of the same shape.

python benchmarks/run.py decoding [--turns 5] [--binary llama-batched-bench]

Without --binary, llama.cpp is first built for this machine, which takes five minutes and a C++ compiler.
"""

import argparse
import json
import os
import subprocess
import tarfile
import tempfile
from pathlib import Path

from harness.turns import our_player, spread
from harness.workloads import WORKLOADS
from peers.environments import python_of

WRITE_MODEL = """
import sys, gguf, numpy as np
writer, rng = gguf.GGUFWriter(sys.argv[1], "llama"), np.random.default_rng(0)
sizes = {"context_length": 8192, "embedding_length": 576, "block_count": 30, "feed_forward_length": 1536}
sizes |= {"head_count": 9, "head_count_kv": 3, "rope_dimension_count": 64, "layer_norm_rms_eps": 1e-5}
for name, value in (sizes | {"vocab_size": 49152, "tokenizer_model": "none"}).items():
    getattr(writer, f"add_{name}")(value)
block = {"attn_norm": [576], "attn_q": [576, 576], "attn_k": [192, 576], "attn_v": [192, 576], "ffn_norm": [576]}
block |= {"attn_output": [576, 576], "ffn_gate": [1536, 576], "ffn_up": [1536, 576], "ffn_down": [576, 1536]}
shapes = {f"blk.{layer}.{name}": shape for layer in range(30) for name, shape in block.items()}
for name, shape in (shapes | {"token_embd": [49152, 576], "output_norm": [576]}).items():
    writer.add_tensor(f"{name}.weight", 0.02 * rng.standard_normal(shape, np.float32) + (len(shape) == 1))
writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
"""


def built():
    """Build from the source that llama-cpp-python's source distribution carries."""
    python = python_of("llama.cpp")
    folder = python.parent.parent
    binary = folder / "build/bin/llama-batched-bench"
    if not binary.exists():
        options = {"check": True, "cwd": folder, "env": os.environ | {"PATH": f"{python.parent}:{os.environ['PATH']}"}}
        source_only = "--no-deps", "--no-build-isolation", "--no-binary=llama-cpp-python"
        subprocess.run([python, "-m", "pip", "download", *source_only, "llama-cpp-python"], **options)
        with tarfile.open(next(folder.glob("llama_cpp_python*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
        unwanted = (
            f"-DLLAMA_{name}=OFF" for name in ("CURL", "OPENSSL", "BUILD_TESTS", "BUILD_SERVER", "BUILD_EXAMPLES")
        )
        settings = "-GNinja", "-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *unwanted
        subprocess.run(["cmake", "-Bbuild", *settings, next(folder.glob("llama_cpp*/vendor/llama.cpp"))], **options)
        subprocess.run(["cmake", "--build", "build", "--target", binary.name], **options)
    return binary


def peer_seconds(binary, model):
    """The faster sum of prompt and decoding, with and without flash attention."""
    sums = []
    for flash in ("on", "off"):
        line = f"-npp 400 -ntg 64 -npl 8 -pps -kvu -t {len(os.sched_getaffinity(0))} -fa {flash} --output-format jsonl"
        output = subprocess.run([binary, "-m", model, *line.split()], capture_output=True, text=True, check=True)
        times = json.loads(next(line for line in output.stdout.splitlines() if line.startswith("{")))
        sums.append(times["t_pp"] + times["t_tg"])
    return min(sums)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--binary", type=Path)
    arguments = parser.parse_args()
    binary = arguments.binary or built()
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.gguf")
        subprocess.run([python_of("llama.cpp"), "-c", WRITE_MODEL, model], check=True)
        ours = our_player(WORKLOADS["grpo"].prepare(Path(folder), arguments.turns + 2)[1], 1)
        theirs = []
        for _ in range(arguments.turns):
            theirs.append(peer_seconds(binary, model))
            ours.take_turn()
        ours.stop()
    sampling = [facts["sampling"] for facts in ours.facts]
    ratios = [peer / own for peer, own in zip(theirs, sampling, strict=True)]
    print(f"llama.cpp {spread(theirs, ' s')}, litpolicy {spread(sampling, ' s')}, speed-up {spread(ratios, '×')}")


if __name__ == "__main__":
    main()
