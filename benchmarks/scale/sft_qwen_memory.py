"""Peak memory and time of `sft_qwen.yaml`, on random weights in the shape of Qwen2.5-1.5B.

python benchmarks/run.py sft_qwen_memory [more flags for fit]

The tokenizer is SmolLM2's, which like Qwen's has ChatML and one token for each digit.
"""

import sys
import tempfile

from harness.processes import fit, measure


def write_model(folder):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = Qwen2Config(
        hidden_size=1536,
        intermediate_size=8960,
        num_hidden_layers=28,
        num_attention_heads=12,
        num_key_value_heads=2,
        vocab_size=151_936,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main():
    with tempfile.TemporaryDirectory() as folder:
        measure(__file__, "--write", folder)
        report, seconds, memory = fit(
            *("--config=sft_qwen.yaml", f"--model.model_name_or_path={folder}", "--trainer.max_steps=2"),
            *("--trainer.val_check_interval=1", "--trainer.limit_val_batches=1", "--trainer.limit_test_batches=1"),
            *("--model.val_answers=0", "--model.test_answers=1", "--model.max_new_tokens=4", *sys.argv[1:]),
        )
    results = report["results"]
    print(f"peak {memory:.1f} GB, {report['seconds_per_update']:.0f} s an update, {seconds:.0f} s in all")
    print(f"loss {results['train']['loss']:.2f} in the last update, and {results['val']['loss']:.2f} held out after it")


if __name__ == "__main__":
    write_model(sys.argv[2]) if sys.argv[1:2] == ["--write"] else main()
