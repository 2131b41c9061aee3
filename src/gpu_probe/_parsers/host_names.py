"""Tells when a short host name and a full one mean the same node."""

from collections import defaultdict
from collections.abc import Iterable


def respelt(names: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """For each of `names` that `known` has in another form, that form. A name that could be two nodes is neither."""
    ours, theirs = set(names), set(known)
    if ours <= theirs:
        return {}
    others, found = _by_short_name(theirs), {}
    for short, group in _by_short_name(ours).items():
        if len(group) == len(others[short]) == 1:
            name, other = group[0], others[short][0]
            if name != other and (short in (name.lower(), other.lower()) or name.lower() == other.lower()):
                found[name] = other
    return found


def in_terms_of(names: Iterable[str], known: Iterable[str]) -> tuple[str, ...]:
    names = tuple(names)
    forms = respelt(names, known)
    return tuple(forms.get(name, name) for name in names)


def _by_short_name(names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        is_address = name.replace(".", "").isdecimal()
        groups[name if is_address else name.partition(".")[0].lower()].append(name)
    return groups
