"""Make a site of each group of units that can be pruned, and say why the others cannot be."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ndspark.compress.graph import structure
from ndspark.compress.graph.footprint import Change, Passage, Site, Skipped, combine_changes
from ndspark.compress.graph.layers import MAX_COVARIANCE_WIDTH, Layer
from ndspark.compress.graph.probing import shapes_by_tensor
from ndspark.compress.recover.refit import can_refit
from ndspark.compress.techniques.base import WorkingModel


@dataclass(frozen=True)
class PrunableUnits:
    """The `detail` of a pruning site, whose `layers` are those that read the units."""

    units: structure.UnitGroup
    # For each of the site's layers, its input channels as (units, channels of each unit).
    input_channels: tuple[np.ndarray, ...]
    change_per_unit: Mapping[str, Change]  # what removing one unit does to each layer, by name
    branch: structure.ResidualBranch | None  # a branch that can go once no unit is left
    branch_layers: tuple[str, ...]  # the names of the layers on that branch

    @property
    def channels_per_unit(self) -> int:
        """The fewest channels that a unit has in a layer that writes it, such as a head's size."""
        layers = self.units.writers if self.units.writers else self.units.readers
        return min(layer.positions.shape[1] for layer in layers)


def find_sites(working: WorkingModel, technique: str) -> tuple[list[Site], list[Skipped]]:
    """Return the sites of the technique with this name, and the groups that must stay whole."""
    model = working.network.model
    shapes = shapes_by_tensor(working.probes)
    groups, unprunable = structure.find_units(model, shapes)
    builder = _PruningSiteBuilder(working, structure.find_branches(model, shapes))
    sites = []
    skipped = list(unprunable)
    for units in groups:
        if reason := builder.reason_to_skip(units):
            skipped.append(Skipped(units.name, units.kind, reason))
        else:
            sites.append(builder.make_site(units, technique))
    return sites, skipped


class _PruningSiteBuilder:
    """Matches groups of units, which know only the names of tensors, with the model's layers."""

    def __init__(self, working: WorkingModel, branches: list[structure.ResidualBranch]) -> None:
        self._network = working.network
        self._fixed = working.fixed
        self._branch_by_result = {branch.result: branch for branch in branches}
        self._layer_by_result = {
            use.result: layer for layer in working.layers for use in layer.uses
        }
        self._layer_by_weight = {layer.weight: layer for layer in working.layers}
        self._layer_by_constant = {
            name: layer for layer in working.layers for name in (layer.weight, layer.bias) if name
        }

    def reason_to_skip(self, units: structure.UnitGroup) -> str | None:
        """Return why these units must all stay, or None if they can be pruned."""
        for layer in self._changed_layers(units):
            if layer is None:
                return "a layer of theirs must stay: it is of another kind"
            if layer.name in self._fixed:
                return f"a layer of theirs must stay: {self._fixed[layer.name]}"
        readers = [self._layer_by_result[reader.result] for reader in units.readers]
        if any(layer.is_wide for layer in readers):
            return f"a layer that reads them has more than {MAX_COVARIANCE_WIDTH} inputs"
        is_shared = len(set(readers)) < len(readers)
        if is_shared or not all(can_refit(layer) and layer.groups == 1 for layer in readers):
            return "a layer that reads them is shared, scaled or grouped, and cannot be refitted"
        if not readers or units.count < 2:
            return "there is only one, or nothing reads them"
        return None

    def make_site(self, units: structure.UnitGroup, technique: str) -> Site:
        """Return the site of units that can be pruned. Its layers are in running order."""
        name = f"{units.kind} of {units.name}"
        readers = sorted(units.readers, key=lambda use: self._layer_by_result[use.result].position)
        layers = tuple(self._layer_by_result[reader.result] for reader in readers)
        branch = self._removable_branch(layers)
        branch_results = branch.layers if branch else ()
        detail = PrunableUnits(
            units,
            tuple(reader.positions for reader in readers),
            self._change_per_unit(units),
            branch,
            tuple(self._layer_by_result[result].name for result in branch_results),
        )
        passage = Passage(name, self._results_between(units), self._count_other_parameters(units))
        return Site(technique, name, layers, passage=passage, detail=detail)

    def _changed_layers(self, units: structure.UnitGroup) -> list[Layer | None]:
        """Return the layers that a cut would change. None stands for a node that is not a layer."""
        layers = [self._layer_by_result.get(use.result) for use in (*units.readers, *units.writers)]
        for name, _, _ in units.constants:
            if name in self._layer_by_constant:
                layers.append(self._layer_by_constant[name])
        return layers

    def _removable_branch(self, readers: tuple[Layer, ...]) -> structure.ResidualBranch | None:
        """Return the residual branch that ends in the units' only reader, if it may be removed."""
        reader = readers[0]
        if len(readers) > 1 or reader.refit_target not in self._branch_by_result:
            return None
        branch = self._branch_by_result[reader.refit_target]
        for result in branch.layers:
            layer = self._layer_by_result.get(result)
            if layer is None or layer.name in self._fixed:
                return None
        return branch if self._ends_in(branch, reader) else None

    def _ends_in(self, branch: structure.ResidualBranch, layer: Layer) -> bool:
        """Say whether a branch's value is just a layer's result, with a constant bias or none."""
        network = self._network
        result = layer.uses[0].result
        if any(
            name and name not in network.constants for name in network.producers[result].input[2:]
        ):
            return False
        if branch.value == result:
            return True
        return set(network.producers[branch.value].input) == {result, layer.bias}

    def _change_per_unit(self, units: structure.UnitGroup) -> dict[str, Change]:
        """Return what removing one unit does to each layer whose weight it is part of."""
        changes: dict[str, list[Change]] = {}
        for name, axis, positions in units.constants:
            layer = self._layer_by_weight.get(name)
            if layer is None:
                continue
            channels = positions.shape[1]
            if layer.groups > 1:  # Whole groups go, and each of the others keeps its size.
                change = Change(share=1 - channels / self._network.constants[name].shape[axis])
            elif axis == output_axis(layer):
                change = Change(outputs=channels)
            else:
                change = Change(inputs=channels)
            changes.setdefault(layer.name, []).append(change)
        return {name: combine_changes(of_layer) for name, of_layer in changes.items()}

    def _count_other_parameters(self, units: structure.UnitGroup) -> int:
        """Count the units' parameters that lie outside the layers' weights, such as biases."""
        count = 0
        for name, axis, positions in units.constants:
            tensor = self._network.constants[name]
            if name not in self._layer_by_weight and tensor.dtype.is_floating_point():
                share = positions.size / tensor.shape[axis]
                count += round(tensor.size * share)
        return count

    def _results_between(self, units: structure.UnitGroup) -> tuple[str, ...]:
        """Return the results of the nodes, other than layers, between writers and readers."""
        written = [writer.result for writer in units.writers]
        downstream = self._network.downstream(written)
        nodes = self._network.nodes_between(written, [reader.source for reader in units.readers])
        results = [node.output[0] for node in nodes]
        return tuple(
            result
            for result in results
            if result in downstream and result not in self._layer_by_result
        )


def output_axis(layer: Layer) -> int:
    """Return the axis of a layer's stored weight that has its output channels."""
    return 1 if layer.transposed else 0
