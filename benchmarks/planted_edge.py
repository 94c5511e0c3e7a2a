"""How much of a planted edge `iql.yaml` finds, and that it finds none in a fair market.

python benchmarks/planted_edge.py
"""

from harness import fit

if __name__ == "__main__":
    for extra in ([], ["--data.planted_edge=0"]):
        for seed in (42, 1, 2):
            report, seconds, _ = fit("--config=iql.yaml", f"--seed_everything={seed}", *extra)
            results = report["results"]
            ours, rule = results["test"]["log_return"], results["baselines"]["planted_rule"]["log_return"]
            share = f"{ours / rule:.0%}" if rule else "-"
            print(
                f"{report['dataset']['source']}, seed {seed}: {results['verdict']}, log return {ours:.2f} "
                f"against the rule's {rule:.2f} ({share}), {report['updates']} updates, {seconds:.0f} s",
                flush=True,
            )
