"""What the module's copies of the notebook's values lack, as NB312 says for a worker's."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations
from types import FunctionType

from nbsafe.definitions.source.effects import changes
from nbsafe.guard.rules.nb312_unfaithful_copy import left_out_of_pickle, overlap
from nbsafe.notebook.magics.export.needs import Needs
from nbsafe.snapshot.pickling import arrays


def losses(needs: Needs) -> Iterator[str]:
    values = {name: needs.namespace.get(name) for name in needs.endings if isinstance(name, str)}
    values = {name: value for name, value in values.items() if name in needs.namespace and not needs.setup_of(name)}
    code = [*needs.functions, *(part for each in needs.definitions for part in each.parts.values())]
    written = {name for each in code if type(each) is FunctionType for name in changes(each.__code__).changed}
    for first, second in combinations([name for name, value in values.items() if arrays.is_array(value)], 2):
        if written & {first, second} and values[first] is not values[second] and overlap(values[first], values[second]):
            yield f"`{first}` and `{second}` share memory only in the notebook. Take one from the other in your code."
    for name, value in values.items():
        for attribute in sorted(left_out_of_pickle(value) & needs.attributes):
            yield f"`{name}.{attribute}` is left out, as a pickle loses it. Keep it in a variable of its own."
