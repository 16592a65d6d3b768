"""The names of the rules about silent errors. Each is the `kind` of its findings."""

from typing import Literal, get_args

Rule = Literal[
    "untrained",
    "stalled",
    "frozen_weight_moves",
    "zero_learning_rate",
    "gradient_not_cleared",
    "gradient_applied_twice",
    "microbatches_dropped",
    "microbatches_rescaled",
    "clipped_while_scaled",
    "optimizer_state_lost",
    "schedule_restarted",
    "data_restarted",
    "weights_overwritten",
    "weights_not_loaded",
    "tie_lost",
    "stale_weights",
    "wrong_weights",
    "log_probs_differ",
    "nonfinite_output",
    "same_batches",
    "repeated_batches",
    "repeated_randomness",
    "recompute_differs",
    "training_in_eval_mode",
    "random_in_eval_mode",
    "masks_differ",
    "double_softmax",
    "broadcast_loss",
    "uneven_token_weights",
    "labels_not_shifted",
]
RULES: tuple[Rule, ...] = get_args(Rule)


def split(selector: str) -> tuple[str, str | None]:
    """An item of the options `silence` and `as_errors` is a rule's name, or "all", and after a colon perhaps a glob."""
    name, _, glob = selector.partition(":")
    return name.strip().lower(), glob.strip() or None
