"""A tool, an environment and rewards in the forms that TRL's manual gives. Nothing here knows litpolicy."""

SEEN = []


def multiply(a: int, b: int) -> int:
    """Multiply two integers.

    Args:
        a: One.
        b: The other.

    Returns:
        Their product.
    """
    return a * b


class Tally:
    def reset(self, **kwargs) -> str | None:
        self.total = 0
        return f" Reach {kwargs['target']}."

    def add(self, step: int) -> int:
        """Add to the total.

        Args:
            step: How much.
        """
        self.total += step
        return self.total

    def get_reward(self) -> float:
        return float(self.total)


def reached(prompts, completions, environments, target, **kwargs):
    SEEN.extend(zip(prompts, completions, [environment.total for environment in environments], strict=True))
    return [float(environment.total == goal) for environment, goal in zip(environments, target, strict=True)]
