"""Matches short host names with fully qualified ones that mean the same node."""

from collections import defaultdict
from collections.abc import Iterable


def matching_names(names: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """Maps each of `names` that `known` has in another form to that form. Ambiguous names are left out."""
    given, known_names = set(names), set(known)
    if given <= known_names:
        return {}
    known_groups, matches = _by_short_name(known_names), {}
    for short, group in _by_short_name(given).items():
        if len(group) == len(known_groups[short]) == 1:
            name, other = group[0], known_groups[short][0]
            if name != other and (short in (name.lower(), other.lower()) or name.lower() == other.lower()):
                matches[name] = other
    return matches


def as_known_names(names: Iterable[str], known: Iterable[str]) -> tuple[str, ...]:
    names = tuple(names)
    forms = matching_names(names, known)
    return tuple(forms.get(name, name) for name in names)


def short_name(name: str) -> str:
    """Returns the name in lower case and without its domain. An IP address stays whole."""
    is_address = name.replace(".", "").isdecimal()
    return name if is_address else name.partition(".")[0].lower()


def _by_short_name(names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[short_name(name)].append(name)
    return groups
