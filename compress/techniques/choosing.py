"""Turn the user's options into the techniques that a job uses, or refuse the options."""

from collections.abc import Mapping, Sequence

from ndspark.compress.techniques import TECHNIQUES
from ndspark.compress.techniques.base import Technique
from ndspark.compress.techniques.lowrank.technique import Factorise
from ndspark.compress.techniques.options import PRECISIONS, TechniqueOptions
from ndspark.compress.techniques.positions import PositionTechnique
from ndspark.spark_ext.errors import UserError, unknown

Techniques = Mapping[str, Technique]  # by name, in the order in which they are applied


def choose_techniques(asked: TechniqueOptions) -> Techniques:
    techniques = (kind(asked) for kind in TECHNIQUES)
    return {technique.name: technique for technique in techniques if technique.wanted}


def position_techniques(techniques: Techniques) -> dict[str, PositionTechnique]:
    return {name: one for name, one in techniques.items() if isinstance(one, PositionTechnique)}


def all_methods() -> list[str]:
    """Return the names that `methods` takes. Precisions are techniques too, but not methods."""
    return [technique.name for technique in TECHNIQUES if technique.refits]


def default_methods(*, has_data: bool, names_layers: bool, counts_work: bool = False) -> list[str]:
    """Return the methods to use where the user names none.

    Only factorising works from the weights alone, and changes one layer without its neighbours.
    `counts_work` says that the budget depends on the sizes of the inputs, as MACs do.
    """
    if names_layers or not has_data:
        return [Factorise.name]
    return [one.name for one in TECHNIQUES if one.refits and (counts_work or not one.needs_shapes)]


def precisions(named: Sequence[str], *, int8: bool) -> tuple[str, ...]:
    """Return the precisions in a fixed order. The flag `int8` is short for naming that one."""
    for name in named:
        if name not in PRECISIONS:
            raise unknown("precision", str(name), PRECISIONS)
    asked = {*named, "int8"} if int8 else set(named)
    return tuple(name for name in PRECISIONS if name in asked)


def check_names(methods: Sequence[str]) -> None:
    for name in methods:
        if name not in all_methods():
            raise unknown("method", str(name), all_methods())


def check_combination(asked: TechniqueOptions, *, has_data: bool) -> None:
    """Refuse options that contradict each other. `asked` has only the methods that were named."""
    for technique in TECHNIQUES:
        if technique.name in asked.methods and technique.needs_rows and not has_data:
            raise UserError(f"{technique.name} needs data, which was not given.")
    if asked.force and asked.methods and Factorise.name not in asked.methods:
        raise UserError("force gives a layer's share to factorise. Add factorise to methods.")
    if asked.vnni and not asked.int8:
        raise UserError("vnni needs int8, which was not given.")


def check_budget(methods: Sequence[str], budget: str, *, counts_work: bool) -> None:
    """Refuse a method that was named, and cannot lower the budget."""
    for technique in TECHNIQUES:
        if technique.name in methods and technique.needs_shapes and not counts_work:
            raise UserError(
                f"{technique.name} saves work and no weights, so it cannot lower the budget "
                f"{budget}. Give --budget latency or --budget macs, or leave it out of methods."
            )


def check_trainable(asked: TechniqueOptions) -> None:
    """Refuse to distil where the job changes nothing that training could mend."""
    if not asked.methods and asked.trainable_precision is None:
        raise UserError("distill trains what is cut or in int8. Give keep, max_drop or int8.")
