"""The reward function that verl loads in the training tests."""


def compute_score(solution_str, ground_truth, **_):
    """Return the fraction of the response's characters that occur in `ground_truth`."""
    match_count = sum(character in ground_truth for character in solution_str)
    return match_count / max(len(solution_str), 1)
