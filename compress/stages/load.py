"""Load the user's model, and find the mistakes in the options that need no rows to be seen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx

from ndspark.compress.cascade import suitability
from ndspark.compress.evaluate.reference import Reference
from ndspark.compress.graph import storage
from ndspark.compress.graph.layer_detection import find_layers
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network
from ndspark.compress.graph.prepare import flatten, prepare
from ndspark.compress.options import CompressionOptions
from ndspark.compress.techniques.choosing import Techniques
from ndspark.ml.feeding.feeder import pre_matches
from ndspark.ml.graph.model import linked, loading
from ndspark.ml.graph.model.describe import count_parameters
from ndspark.ml.graph.model.linked import LinkedModel
from ndspark.ml.graph.running import runtime
from ndspark.ml.hub import lineage
from ndspark.ml.hub.old_cards import with_current_card
from ndspark.ml.hub.sources import resolve
from ndspark.spark_ext.errors import UserError

_OLDEST_OPSET = 7  # onnxruntime runs none that is older.
_IN_MEMORY_BYTES = 2**25  # A larger reference waits in a mapped file, not beside the working model.


@dataclass(frozen=True)
class SourceModel:
    """The user's model twice: untouched, and as the network from which the working model comes."""

    reference: Reference
    network: Network
    layers: Sequence[Layer]
    fixed_layers: Mapping[str, str]  # those that must stay as they are, with the reasons
    pre: onnx.ModelProto | None  # the preprocessing graph, if the user gave one
    pre_matches: Sequence[tuple[str, str]]  # each of its outputs, and the input that it feeds


def load(
    source: loading.ModelSource, options: CompressionOptions, techniques: Techniques
) -> SourceModel:
    stored = loading.load_linked(resolve(source))
    size = linked.saved_size(stored.model)
    users_model = LinkedModel(with_current_card(stored.model))  # Every result inherits its card.
    del stored
    suitability.check_model(users_model, options)
    opset = max((one.least_opset for one in techniques.values()), default=_OLDEST_OPSET)
    network = prepare(users_model.model, opset)
    network.model.graph.metadata_props.update(lineage.record_for(users_model))
    for technique in techniques.values():
        network = technique.before_finding_layers(network)
    layers = find_layers(network)
    pre = loading.load_model(resolve(options.pre)) if options.pre else None
    matches = pre_matches(pre, network.input_ports) if pre else []
    storage.spill(network.model)
    runtime.check_loads(network.to_linked_model().model)
    fixed_layers = options.fixed_layers(layers)
    return SourceModel(_reference(users_model, size), network, layers, fixed_layers, pre, matches)


def _reference(model: LinkedModel, size: int) -> Reference:
    parameters = count_parameters(model.model)
    if size > _IN_MEMORY_BYTES and not linked.is_linked(model.model):
        model = LinkedModel.of(model.model, None)
    try:
        runtime.check_loads(model.model)
    except UserError as error:
        # Its opset is too old, for example. The least change that makes it run has to stand in.
        converted = flatten(model.model, _OLDEST_OPSET).to_linked_model()
        return Reference(converted, parameters, size, converted_because=str(error))
    return Reference(model, parameters, size)
