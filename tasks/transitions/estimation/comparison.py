"""Choose among policies by held-out episodes."""


def compare_policies(policies, train, held_out, spaces, gamma, seed):
    return policies


def best_supported(found):
    return len(found) - 1
