"""The words for each sign that a rank can observe. A text may name the observation's `where`, `names` and values."""

from typing import NamedTuple

from probe.storage.events import Sign
from probe.storage.rules import Rule


class Wording(NamedTuple):
    """The arguments of `warning`."""

    rule: Rule
    headline: str
    seen: str
    why: str
    fix: str


WORDINGS: dict[Sign, Wording] = {
    "no update": Wording(
        "untrained",
        "{where} is never called, so its parameters never learn",
        "their gradients were made and cleared {count} times, and no update used them",
        "the weights are still those that the job began with",
        "call optimizer.step() between backward() and zero_grad()",
    ),
    "zero learning rate": Wording(
        "zero_learning_rate",
        "the learning rate of {where} is stuck at 0",
        "every group's learning rate has been 0 in each update since",
        "these updates train nothing",
        "step the scheduler once for each update, and give it the job's true number of updates",
    ),
    "not cleared": Wording(
        "gradient_not_cleared",
        "gradients are not cleared after {where}",
        "when the next backward pass began, the gradient of {names} still held what the update had applied",
        "each update applies the sum of all gradients so far, like a momentum that never decays",
        "call optimizer.zero_grad() once for each update",
    ),
    "listed twice": Wording(
        "gradient_applied_twice",
        "{where} has a duplicate parameter",
        "the optimizer lists {names} twice",
        "each update applies that gradient twice, and weight decay too",
        "list each parameter once: a tied or shared one comes with every module that holds it",
    ),
    "applied twice": Wording(
        "gradient_applied_twice",
        "{where} applies a gradient twice",
        "{earlier} had applied the gradient of {names}, and no backward pass ran in between",
        "the parameter moves twice for one batch",
        "put each parameter in one optimizer, and step that once: scaler.step() calls optimizer.step() itself",
    ),
    "clipped while scaled": Wording(
        "clipped_while_scaled",
        "{where} clips gradients that still carry the loss scale",
        "they were clipped to {limit:g}, and only then unscaled by {scale:g}",
        "the applied gradients are that many times smaller than the limit, so the model hardly moves",
        "call scaler.unscale_(optimizer) before the clip",
    ),
    "weights reset": Wording(
        "weights_overwritten",
        "the trained weights of {where} are overwritten",
        "between two updates of one optimizer, weights such as {names} were replaced by {replaced_by}",
        "what was learnt is lost, while the optimizer goes on as before",
        "look for code that loads or initialises the model again inside the loop",
    ),
    "nothing loaded": Wording(
        "weights_not_loaded",
        "load_state_dict has loaded nothing into {where}",
        "no key of the checkpoint, such as {names}, matches the model's, and strict=False hides that",
        "the model runs on the weights that it had before",
        "strip or add the prefix that a wrapper has put on the keys, and load with strict=True",
    ),
    "empty load": Wording(
        "weights_not_loaded",
        "load_state_dict has loaded nothing into {where}",
        "the checkpoint is empty, and strict=False hides the missing keys",
        "the model runs on the weights that it had before",
        "look at the keys that are saved: a filter may have dropped them all",
    ),
    "step count lost": Wording(
        "optimizer_state_lost",
        "{where} has lost its step count",
        "it has moments for {names}, and its count of their updates is 0",
        "the bias correction is wrong, so the updates have the wrong size",
        "advance the count of every parameter and group, and save and load it with the moments",
    ),
    "load overwritten": Wording(
        "weights_overwritten",
        "the weights that were loaded into {where} are overwritten",
        "between the load and the first forward pass, {names} got unrelated values, as if initialised again",
        "the checkpoint's values are lost",
        "initialise the model first, and load it last",
    ),
    "load undone": Wording(
        "stale_weights",
        "the first update has undone the load of {where}",
        "after it, weights such as {names} were back near their values from before the load",
        "the optimizer holds stale master copies of them, which overwrite what was loaded",
        "load the weights before the master copies are made, or copy them into the masters too",
    ),
    "tie lost": Wording(
        "tie_lost",
        "{where} are no longer tied",
        "they were one shared parameter, and are two when the model is trained",
        "they drift apart, and a checkpoint that stores only one of them changes the model",
        "tie them again after the load or the move, and before the optimizer is built",
    ),
    "stale cast": Wording(
        "stale_weights",
        "the forward pass runs on stale weights from autocast's cache",
        "the casts of {names} are older than the last update, which was made inside the autocast block",
        "until the block ends, no update reaches the forward pass",
        "put only the forward pass and the loss under autocast, or pass cache_enabled=False",
    ),
    "received weights unused": Wording(
        "stale_weights",
        "{where} receives new weights and runs on stale ones",
        "again and again it is sent a tensor like {names}, which another rank trains, and its own never changes",
        "what it computes comes from old weights",
        "look for a load that overwrites the new weights, or for a buffer that is never copied into the model",
    ),
    "seeded again": Wording(
        "repeated_randomness",
        "the training of {where} repeats the same random numbers",
        "the generator's state before a pass comes round again, with a period of {period} in steps",
        "it is seeded again and again, so dropout masks, noise and shuffling are not fresh",
        "call manual_seed once, before the loop, and give an evaluation a generator of its own or fork_rng()",
    ),
    "eval mode": Wording(
        "training_in_eval_mode",
        "{where} is trained in eval mode",
        "its backward passes and updates go on with training=False, also in {names}",
        "dropout is off, and running statistics stand still",
        "call model.train() before the training, and after each evaluation",
    ),
    "dropout in eval mode": Wording(
        "random_in_eval_mode",
        "{where} applies dropout in eval mode",
        "while every module had training=False, {function} drew a random mask",
        "evaluations are noisy and too low, and the same input gives another output each time",
        "pass training=self.training, or dropout_p=0 in eval mode, and register every dropout as a submodule",
    ),
    "probabilities as logits": Wording(
        "double_softmax",
        "the loss of {where} applies a {activation} twice",
        "{function} takes logits, and is given the probabilities of a {activation}",
        "the loss can't get near 0, and a confident mistake gets almost no gradient",
        "give it the scores from before the {activation}",
    ),
    "broadcast": Wording(
        "broadcast_loss",
        "{where} broadcasts [N] against [N, 1]",
        "{function} has turned {size} values into the shape [{size}, {size}], which is then reduced to the loss",
        "each prediction is compared with every sample's target, so the model learns only their mean",
        "give both operands one shape, as with squeeze(-1)",
    ),
    "mean of means": Wording(
        "uneven_token_weights",
        "{where} weighs tokens unequally across microbatches",
        "the microbatches of one update had {fewest:.0f} to {most:.0f} tokens, and their mean losses counted alike",
        "this mean of means favours short microbatches, and changes with the number of accumulation steps",
        'take reduction="sum", and divide by the number of tokens in the whole update',
    ),
    "labels are inputs": Wording(
        "labels_not_shifted",
        "the labels of {where} are not shifted",
        "its targets are the same tokens, in the same places, as those that the model has embedded",
        "the model learns to copy its input, and the loss falls almost to 0",
        "let each position predict the next token: drop the last input and the first label",
    ),
}
# They are added to `seen` where the observation has their values.
SCHEDULER = "; {scheduler} has been stepped {position:.0f} times in {num_updates} updates"
