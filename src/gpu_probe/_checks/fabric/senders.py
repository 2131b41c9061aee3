"""Finds the rank of a process group that causes wrong values."""

from collections.abc import Set


def faulty_ranks(wrong: Set[tuple[int, int]]) -> tuple[set[int], set[int]]:
    """Returns the faulty ranks and the suspects. `wrong` has a (sender, receiver) for each corrupted transfer.

    Counting wrong senders would not work: in a ring, one bad rank corrupts the data that it forwards for all others.
    """
    faulty = {sender for sender, receiver in wrong if sender == receiver}
    rest = [set(transfer) for transfer in wrong if faulty.isdisjoint(transfer)]
    if rest and len(common := set.intersection(*rest)) == 1:
        return faulty | common, set()
    return faulty, set().union(*rest)
