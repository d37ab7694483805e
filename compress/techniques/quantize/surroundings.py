"""Find what lies around each layer, as far as that decides its formats and their losses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network
from ndspark.compress.techniques.quantize.channel_groups import (
    ChannelGroup,
    feeds_a_matrix,
    find_channel_groups,
)
from ndspark.compress.techniques.quantize.choices import layers_before_choices
from ndspark.compress.techniques.quantize.conversion import integer_layers
from ndspark.compress.techniques.quantize.regions import after_clamp, find_regions


@dataclass(frozen=True)
class Surroundings:
    """What lies around a layer, if all the layers that can compute in integers do."""

    can_run_in_integers: bool
    is_before_a_choice: bool = False
    source_group: ChannelGroup | None = None
    result_group: ChannelGroup | None = None
    rounded_result: str | None = None  # given if its rounding counts toward the layer's loss

    @property
    def tensors(self) -> list[str]:
        """The tensors whose channels' ranges the losses depend on, besides the layer's input."""
        groups = [group for group in (self.source_group, self.result_group) if group]
        names = [name for group in groups for name in group.calibrated_tensors]
        return [*names, self.rounded_result] if self.rounded_result else names


def find_surroundings(network: Network, layers: Sequence[Layer]) -> dict[str, Surroundings]:
    """Return what lies around each of these layers, by its name."""
    in_integers = integer_layers(network, layers)
    convolutions = [layer for layer in in_integers if layer.kind == "conv"]
    groups = find_channel_groups(network, convolutions, find_regions(network, convolutions))
    by_reader = {layer: group for group in groups for layer in group.readers}
    by_start = {group.tensors[0]: group for group in groups}
    before_choices = layers_before_choices(network, layers)
    found = {
        layer.name: Surroundings(layer in in_integers, layer.name in before_choices)
        for layer in layers
    }
    for layer in convolutions:
        result = after_clamp(network, layer.uses[0].result)
        # A tensor's rounding usually counts toward the layer that reads it. Around groups, that
        # layer often stays in float, so the one that writes the tensor answers for it too.
        if layer in by_reader or result in by_start:
            found[layer.name] = replace(
                found[layer.name],
                source_group=by_reader.get(layer),
                result_group=by_start.get(result),
                rounded_result=None if feeds_a_matrix(network, result) else result,
            )
    return found
