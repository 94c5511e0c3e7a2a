"""How this folder was made, with the last release of format 1: `python make_runs.py CHECKOUT`, in an empty folder.

That release adapted only the attention of Granite MoE, but the routers of Qwen3-MoE too, and rounded no expert.
"""

import json
import runpy
import shutil
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SHAPE = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2}
SHAPE |= {"tie_word_embeddings": True, "initializer_range": 0.1, "eos_token_id": 0, "pad_token_id": None}
MODELS = {
    "granitemoe": {"hidden_size": 16, "intermediate_size": 16, "num_local_experts": 3},
    "qwen3_moe": {"hidden_size": 64, "head_dim": 32, "moe_intermediate_size": 16, "num_experts": 3},
}
LINE = (
    *("--config=sft.yaml", "--data=TextData", "--data.path=rows.jsonl", "--data.batch_size=4", "--model.lr=1e-2"),
    *("--model.lora={r: 1}", "--model.max_new_tokens=2", "--trainer.accelerator=cpu", "--trainer.max_steps=2"),
    *("--trainer.val_check_interval=2", "--trainer.log_every_n_steps=1", "--model.warmup_steps=0"),
    *("--data.val_fraction=0.2", "--data.test_fraction=0.2"),
)
RUNS = {
    "granitemoe": (*LINE, "--model.model_name_or_path=models/granitemoe"),
    "qwen3_moe": (*LINE, "--model.model_name_or_path=models/qwen3_moe", "--model.quantization=nf4"),
}
LONGER = ("--ckpt_path=last", "--trainer.max_steps=4")

if __name__ == "__main__":
    main = runpy.run_path(f"{sys.argv[1]}/cli.py")["main"]
    tokenizer = AutoTokenizer.from_pretrained(f"{sys.argv[1]}/tests/stored/v1/model")
    rows = [{"prompt": f"is {number} even?", "completion": " no" if number % 2 else " yes"} for number in range(20)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name, line in RUNS.items():
        torch.manual_seed(0)
        config = AutoConfig.for_model(name, vocab_size=len(tokenizer), **SHAPE, **MODELS[name])
        AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(f"models/{name}")
        tokenizer.save_pretrained(f"models/{name}")
        run = Path("runs", name, "version_0")
        main(["fit", *line, f"--name={name}"])
        left_out = ["events*", "previous*", "*.html", "*.png", ".*"]
        shutil.copytree(run, name, ignore=shutil.ignore_patterns(*left_out))
        main(["fit", f"--config={run}/config.yaml", *LONGER])
        train = json.loads((run / "train_report.json").read_text())["results"]["train"]
        Path(name, "resumed.json").write_text(json.dumps({key: train[key] for key in ("loss", "grad_norm")}) + "\n")
    shutil.rmtree("runs")
