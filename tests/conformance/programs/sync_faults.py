"""The faults of a weight sync that the RL programs plant, each on one of three workers."""

# By worker: at which sync, counted from 1 for the one after the first iteration.
SKIPPED = (1, 4)
RESTORED = (1, 8)
LEFT_OUT = (2, 3)
SWAPPED = (2, 6)
BEHIND_FROM = (3, 7)


class FaultySync:
    """Turns the weights that a worker is sent into those that it ends up with. None leaves it as it is."""

    def __init__(self, worker, left_out, swapped):
        self._worker = worker
        self._left_out = left_out
        self._swapped = swapped
        self._sent = []

    def __call__(self, weights):
        self._sent.append(weights)
        sync = len(self._sent) - 1
        here = (self._worker, sync)
        if here == SKIPPED:
            return None
        if here == RESTORED:
            return self._sent[1]
        if here == LEFT_OUT:
            return weights | {name: self._sent[-2][name] for name in self._left_out}
        if here == SWAPPED:
            first, second = self._swapped
            return weights | {first: weights[second], second: weights[first]}
        if self._worker == BEHIND_FROM[0] and sync >= BEHIND_FROM[1]:
            return self._sent[-2]
        return weights
