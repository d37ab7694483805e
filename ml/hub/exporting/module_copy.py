"""Copy a user's torch module for export, so that nothing that follows can change the original."""

import copy
from typing import Any

import torch

from ndspark.spark_ext.errors import UserError

_WRAPPERS = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
# Lightning's trainer, and what `Module.compile` made of the original.
_CLEARED = ("_trainer", "_compiled_call_impl")
_SHARED = ("model_card_data",)  # sentence-transformers keeps its trainer and data sets there.
# Accelerate keeps a module's own `forward` under these names, when it wraps that for mixed
# precision or to move inputs to a device.
_OWN_FORWARDS = ("_original_forward", "_old_forward")

Memo = dict[int, Any]  # as for `copy.deepcopy`: the copy of each object, by the original's id


def for_export(module: torch.nn.Module) -> Any:
    """Return a copy on the CPU, in float32 and in evaluation mode, with no wrappers at any depth.

    A plain `deepcopy` would take a GPU's memory twice, and fails on computed weights, open files
    and locks, all of which modules hold in training.
    """
    originals = list(module.modules())
    memo: Memo = {id(original): object.__new__(type(original)) for original in originals}
    for original in originals:
        memo[id(original)] = memo[id(unwrap(original))]
        for name, value in (vars(original) | original._parameters | original._buffers).items():
            if isinstance(value, torch.Tensor) and id(value) not in memo:
                memo[id(value)] = _copy_tensor(name, value)
    for original in originals:
        if unwrap(original) is original:
            memo[id(original)].__dict__.update(_copy_attributes(original, memo))
    result = memo[id(module)]
    result.eval()
    use_plain_attention(result)
    return result


def unwrap(module: Any) -> Any:
    """Return the module inside any `DataParallel`, `DistributedDataParallel` or `torch.compile`."""
    if isinstance(module, _WRAPPERS):
        return unwrap(module.module)
    return unwrap(module._orig_mod) if "_orig_mod" in module._modules else module


def use_plain_attention(model: Any) -> None:
    """Make attention plain MatMul and Softmax. The fused form is exported with guards for NaN."""
    for module in model.modules():
        if getattr(module, "fused_attn", False):  # timm
            module.fused_attn = False
        elif hasattr(module, "set_attn_implementation"):  # transformers
            module.set_attn_implementation("eager")
            module.config.use_cache = False


def _copy_tensor(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise UserError(
            f"its {name} has no values yet. Load all its weights into memory, or if it is a lazy "
            "module, call it once."
        )
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    values = tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(values, requires_grad=False)
    return values


def _copy_attributes(module: torch.nn.Module, memo: Memo) -> dict[str, Any]:
    attributes = dict(vars(module))
    is_compiled = hasattr(attributes.get("forward"), "_torchdynamo_orig_callable")
    if is_compiled:
        attributes["forward"] = attributes["forward"]._torchdynamo_orig_callable
    for name in _OWN_FORWARDS:
        if name in attributes:
            attributes["forward"] = attributes.pop(name)
    for name, value in attributes.items():  # A module's code may move its inputs to these.
        if isinstance(value, torch.device):
            attributes[name] = torch.device("cpu")
        elif isinstance(value, torch.dtype) and value.is_floating_point:
            attributes[name] = torch.float32
    attributes |= {name: None for name in _CLEARED if name in attributes}
    return {
        name: value if name in _SHARED else _copy_or_share(value, memo)
        for name, value in attributes.items()
    }


def _copy_or_share(value: Any, memo: Memo) -> Any:
    """Return a deep copy, or the value itself if it cannot be copied, as a log file cannot."""
    known = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # Each class refuses in its own way.
        while len(memo) > known:  # Forget the copies that were left half made.
            memo.popitem()
        return value
