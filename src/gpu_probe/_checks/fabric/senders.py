"""Which rank of a group is behind wrong values."""

from collections.abc import Set


def culprits(wrong: Set[tuple[int, int]]) -> tuple[set[int], set[int]]:
    """Those that are named, and the suspects. `wrong` has a (sender, receiver) for each way that data went wrong.

    Counting wrong senders would not do: in a ring one bad rank spoils what it passes on for all the others.
    """
    named = {sender for sender, receiver in wrong if sender == receiver}
    rest = [set(way) for way in wrong if named.isdisjoint(way)]
    if rest and len(common := set.intersection(*rest)) == 1:
        return named | common, set()
    return named, set().union(*rest)
