"""Name the results of an estimated test as the report does."""

from litpolicy.data.decisions import Act, Evaluation
from litpolicy.tasks.transitions.estimation.episodes import FittedQEvaluation
from litpolicy.tasks.transitions.estimation.estimates import overlap, verdict
from litpolicy.tasks.transitions.estimation.one_step.doubly_robust import DoublyRobust


def estimated_test(
    scorer: FittedQEvaluation | DoublyRobust, policy: Act, baselines: dict[str, Act], method: str, propensities: str
) -> Evaluation:
    """Score a policy beside the log's own and the baselines, with its gain over each, and give a verdict."""
    scores = scorer.assess(policy).metrics()
    others = {name: scorer.assess(baseline).metrics() for name, baseline in baselines.items()}
    findings = {
        "evaluation": f"an estimate, by {method}",
        "verdict": verdict(scores),
        "overlap": overlap(scores),
        "propensities": propensities,
        "baselines": {"behaviour": scorer.logged().metrics("estimated_return"), **others},
        "gains": {name: scorer.difference(policy, baseline).metrics("gain") for name, baseline in baselines.items()},
    }
    return Evaluation(scores, findings)
