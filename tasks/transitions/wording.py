"""Put a policy's measured or estimated return into words."""

from litpolicy.runtime.messages import number
from litpolicy.tasks.outcome import Outcome

COMPARED_METRICS = ("return", "return_error", "episode_length", "estimated_return")
ESTIMATE_WARNING = (
    "There is no environment to evaluate in, so estimated_return is an estimate, by fitted Q evaluation on held-out "
    "episodes. It is discounted, and can be far off where the policy leaves what the log covers."
)
_PHRASES = {"return": "mean return is", "estimated_return": "discounted return is estimated at"}


def headline(outcome: Outcome) -> str | None:
    """Compare the policy's return with that of the log. Return None if the results hold no return."""
    for metric, phrase in _PHRASES.items():
        if metric in outcome.scores:
            result = f"the policy's {phrase} {number(outcome.scores[metric])}"
            if outcome.baselines:
                result += f", against {number(outcome.baselines['behaviour'][metric])} for the log's own"
            return result
    return None


def remarks(outcome: Outcome) -> list[str]:
    """Say how the test's score was obtained."""
    if outcome.split != "test" or "evaluation" not in outcome.results:
        return []
    return [f"The score is {outcome.results['evaluation']}. `behaviour` is the policy that made the log."]
