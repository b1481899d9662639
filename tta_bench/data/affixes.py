"""Match two sets of sample names that differ by one constant prefix or suffix on each side."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import product, takewhile

type _Core = tuple[str, str]  # the subdirectory, and the stem without its affix


@dataclass(frozen=True)
class _Affix:
    """A prefix or a suffix that all stems of one side share, and their names by core."""

    prefix: str
    suffix: str
    names: dict[_Core, str]

    @property
    def length(self) -> int:
        return len(self.prefix + self.suffix)

    @property
    def has_adjacent_number(self) -> bool:
        return bool(re.match(r"[\W_]*\d", self.suffix or self.prefix[::-1]))

    @property
    def splits_number(self) -> bool:
        return any(
            re.fullmatch(r"\d\d", self.prefix[-1:] + core[0]) or re.fullmatch(r"\d\d", core[-1] + self.suffix[:1])
            for _, core in self.names
        )


def _find_common_prefix(stems: Collection[str]) -> str:
    pairs = zip(min(stems), max(stems), strict=False)
    return "".join(first for first, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _list_affixes(names: Collection[str]) -> Iterator[_Affix]:
    parts = {name: name.rpartition("/")[::2] for name in names}
    stems = [stem for _, stem in parts.values()]
    max_length = min(map(len, stems)) - 1  # a core is never empty
    common_prefix = _find_common_prefix(stems)[:max_length]
    common_suffix = _find_common_prefix([stem[::-1] for stem in stems])[:max_length][::-1]
    affixes = [(common_prefix[:end], "") for end in range(len(common_prefix) + 1)]
    affixes += [("", common_suffix[start:]) for start in range(len(common_suffix))]
    for prefix, suffix in affixes:
        cores = {
            (directory, stem.removeprefix(prefix).removesuffix(suffix)): name
            for name, (directory, stem) in parts.items()
        }
        yield _Affix(prefix, suffix, cores)


def _is_naming_convention(first: _Affix, second: _Affix) -> bool:
    """Return whether the affixes name the kind of file. Otherwise they may tell different samples apart."""
    if first.splits_number or second.splits_number or (first.has_adjacent_number and second.has_adjacent_number):
        return False  # 101 and 201, or day1_a and day2_a
    if len(cores := {core for _, core in first.names}) > 1 or not (first.length and second.length):
        return True
    # One stem does not show which part is constant, so the shared part must hold a number.
    return bool(re.search(r"\d(?![a-zA-Z])", cores.pop()))


def match_affixed_names(first_names: Collection[str], second_names: Collection[str]) -> dict[str, str]:
    """Map names of the first side to those of the second, by the pair of affixes that matches most of them.

    Names are relative paths without an extension, and their subdirectories must be equal. The result may be partial.
    """
    candidates = product(_list_affixes(first_names), _list_affixes(second_names))
    matches = ((first, second, first.names.keys() & second.names) for first, second in candidates)
    first, second, cores = min(matches, key=lambda match: (-len(match[2]), match[0].length + match[1].length))
    return {first.names[core]: second.names[core] for core in cores} if _is_naming_convention(first, second) else {}
