"""Bring several models to one version of each operator set, or name the operator at fault."""

from collections.abc import Mapping

import onnx
from onnx import defs, helper

from ndspark.ml.graph.editing import ort_operators
from ndspark.ml.graph.editing.traversal import model_nodes, operator_nodes
from ndspark.ml.graph.editing.upgrade import (
    changed_operators,
    minimum_ir_version,
    normalise_default_domain,
    upgrade_opset,
)
from ndspark.spark_ext.errors import UserError

# These are the newest that onnxruntime 1.32 reads. `onnx.helper.make_model` may stamp newer ones.
NEWEST_OPSET = 28
NEWEST_IR = 14

_OLDEST_IR = 4  # Before it, initialisers had to be listed as inputs.
# A bare graph is taken to have the other models' opset, but at least 13, or 21 if it is alone.
_BARE_GRAPH_MIN_OPSET = 13
_BARE_GRAPH_DEFAULT_OPSET = 21


def reconcile(models: Mapping[str, onnx.ModelProto]) -> dict[str, onnx.ModelProto]:
    """Return the models with equal opsets and IR versions. The given models may be changed.

    The keys are the labels by which error messages call the models. A model that declares no opset
    stands for a bare graph, whose versions are guessed from its nodes.
    """
    for model in models.values():
        normalise_default_domain(model)
        _lower_unreadable_opset(model)
    declared = _highest_versions(models)
    for label, model in models.items():
        if not model.opset_import:
            _set_versions(model, _guess_versions(model, label, declared))

    versions = _highest_versions(models)
    ir_versions = [model.ir_version for model in models.values()]
    ir_version = max(_OLDEST_IR, minimum_ir_version(versions.get("", 1)), *ir_versions)
    reconciled = {}
    for label, model in models.items():
        model.ir_version = min(ir_version, NEWEST_IR)
        reconciled[label] = _raise_versions(model, label, versions)
    return reconciled


def _raise_versions(
    model: onnx.ModelProto, label: str, versions: Mapping[str, int]
) -> onnx.ModelProto:
    for domain, old in [(opset.domain, opset.version) for opset in model.opset_import]:
        new = versions.get(domain, old)
        if not domain:
            model = upgrade_opset(model, new, label)
        elif new != old:
            _check_valid_in_version(model, label, domain, old, new)
    for owner in (model, *model.functions):
        _set_versions(owner, versions)
    return model


def _check_valid_in_version(
    model: onnx.ModelProto, label: str, domain: str, old: int, new: int
) -> None:
    """Refuse a node that is not valid as it stands, as only ONNX's own domain has a converter."""
    for node in operator_nodes(model, domain):
        if not _matches_schema(node, new):
            raise UserError(
                f"{label} has version {old} of {domain}, and its {node.op_type} cannot be "
                f"converted to version {new}. Export the models again with one version."
            )


def _lower_unreadable_opset(model: onnx.ModelProto) -> None:
    """Lower an opset that is too new for onnxruntime, if no operator of the model needs it."""
    for owner in (model, *model.functions):
        for opset in owner.opset_import:
            too_new = not opset.domain and opset.version > NEWEST_OPSET
            if too_new and not changed_operators(model, opset.version, NEWEST_OPSET):
                opset.version = NEWEST_OPSET


def _highest_versions(models: Mapping[str, onnx.ModelProto]) -> dict[str, int]:
    """Return the highest version of each domain, among the models that use the domain."""
    highest = {"": 0}
    for model in models.values():
        used_domains = {"", *(node.domain for node in model_nodes(model))}
        for owner in (model, *model.functions):
            for opset in owner.opset_import:
                if opset.domain in used_domains:
                    highest[opset.domain] = max(opset.version, highest.get(opset.domain, 0))
    return {domain: version for domain, version in highest.items() if version}


def _guess_versions(
    model: onnx.ModelProto, label: str, preferred: Mapping[str, int]
) -> dict[str, int]:
    """Return the versions nearest to the preferred ones in which a bare graph's nodes are valid."""
    versions = {}
    for domain in dict.fromkeys(["", *(node.domain for node in operator_nodes(model))]):
        if domain:
            start = preferred.get(domain, 1)
        else:
            start = max(preferred.get("", _BARE_GRAPH_DEFAULT_OPSET), _BARE_GRAPH_MIN_OPSET)
        candidates = [*range(start, NEWEST_OPSET + 1), *range(start - 1, 0, -1)]
        for node in operator_nodes(model, domain):
            may_be_custom = bool(domain) or node.op_type in ort_operators.OPERATORS
            if may_be_custom and not defs.has(node.op_type, domain):
                continue
            candidates = [version for version in candidates if _matches_schema(node, version)]
            if not candidates:
                raise UserError(
                    f"{label} is a graph with no opset, and none suits both its {node.op_type} "
                    "and the nodes before that. Check that node's inputs and attributes."
                )
        versions[domain] = candidates[0]
    return versions


def _matches_schema(node: onnx.NodeProto, version: int) -> bool:
    """Say whether the node has the inputs and attributes of its operator in this version."""
    if not defs.has(node.op_type, version, node.domain):
        return False
    schema = defs.get_schema(node.op_type, version, node.domain)
    allowed = schema.attributes
    required = {name for name, attribute in allowed.items() if attribute.required}
    present = {attribute.name for attribute in node.attribute}
    return (
        not schema.deprecated
        and schema.min_input <= len(node.input) <= schema.max_input
        and required <= present <= set(allowed)
    )


def _set_versions(owner: onnx.ModelProto | onnx.FunctionProto, versions: Mapping[str, int]) -> None:
    del owner.opset_import[:]
    for domain, version in versions.items():
        owner.opset_import.append(helper.make_opsetid(domain, version))
