"""Run a network to find its padding, and to confirm that its stack was read correctly.

A rewrite drops the masks of the stack's attention, and masks the padding itself. That is right only
if the masks do nothing else, so those that are a bias for each position are told apart, and kept.
In the end a real merge is compared with a simulated one, which keeps the masks and all shapes. So a
graph that is misread in any way is left as it is.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ndspark.compress.graph.editor import Edit, apply_edits
from ndspark.compress.graph.network import SHAPE_OPERATORS, Network, Tensors
from ndspark.compress.graph.partial import PartialSession
from ndspark.compress.techniques.base import WorkingModel
from ndspark.compress.techniques.merge_tokens import rewriting
from ndspark.compress.techniques.merge_tokens.attention import CAUSAL, POSITION_BIAS
from ndspark.compress.techniques.merge_tokens.following import WINDOWS, Obstacle
from ndspark.compress.techniques.merge_tokens.rewriting import CheckedStack, Padding
from ndspark.compress.techniques.merge_tokens.stacks import Stack
from ndspark.spark_ext.errors import UserError

SHORT_ROW = 32  # Where lengths vary, a row of so many tokens is left whole, and none keeps fewer.
_FEWEST_TOKENS = 4  # the same, where all rows are equally long
_LEAST_GAIN = 0.05  # At least this share of the rows' tokens must lie beyond that number.
_TOLERANCES = {2: 2e-2, 4: 2e-4, 8: 2e-4}  # of the outputs, by the bytes of the model's floats
_HIDDEN = -1e3  # A key whose bias is lower than this gets no attention.
_TRIAL_RULE, _TRIAL_SHARE = "novelty", 0.6
_UNCLEAR_MASK = "its attention's mask is not just the padding of each row"
_MISREAD = "a trial merge did not give the outputs that it should"


def check_stack(working: WorkingModel, stack: Stack) -> CheckedStack:
    """Return a stack that is safe to rewrite, or raise an `Obstacle`."""
    obstacles = []
    for padding in _guess_padding(working, stack):
        try:
            return _check_with(working, stack, padding)
        except Obstacle as obstacle:
            obstacles.append(obstacle)
    raise obstacles[0]


def _check_with(working: WorkingModel, stack: Stack, padding: Padding | None) -> CheckedStack:
    network, states = working.network, stack.blocks[0].states
    lengths = [probe[states][stack.token_axis(states)] for probe in working.probes]
    least = SHORT_ROW if padding or len(set(lengths)) > 1 else _FEWEST_TOKENS
    is_real = np.ones(lengths[0], bool)  # for each token of the typical row
    if padding:
        run = PartialSession(network, [padding.tensor])
        is_real = _real_tokens(run, padding, working.row)[0]
        reals = [_real_tokens(run, padding, batch) for batch in working.batches]
        feeds = _with_padding(working, run, padding, reals)
        if is_real.all():  # Otherwise the rows come padded, and merging also drops their padding.
            lengths = np.concatenate([real.sum(axis=1) for real in reals]).tolist()
    else:
        feeds = _some_rows(working, working.batches[0], [0, -1])
    if sum(max(length - least, 0) for length in lengths) <= _LEAST_GAIN * sum(lengths):
        raise Obstacle(f"its rows are short, and one of up to {least} tokens is left whole")

    first_attention = stack.attentions[0].result
    tensors = PartialSession(network, [states, first_attention, *stack.masks])(working.row)
    biases = [name for name in stack.masks if _is_position_bias(tensors[name], is_real)]
    biasing = _nodes_that_add(biases, network, stack)
    types = tensors[states].dtype, tensors[first_attention].dtype
    checked = CheckedStack(stack, padding, least, *types, biasing)
    _compare_with_simulation(working, replace(checked, least=_FEWEST_TOKENS), feeds)
    return checked


def _guess_padding(working: WorkingModel, stack: Stack) -> list[Padding | None]:
    """Find the earliest tensor that the masks come from, and that has one value for real tokens.

    That is usually an input, but may be a comparison of the tokens with the padding token. If the
    typical row comes padded, either of its two values may be the one.
    """
    network, states = working.network, stack.blocks[0].states
    carriers = _value_carriers(network)
    sources = {name for name in stack.masks if name in carriers}
    if not sources:
        return [None]
    for node in reversed(network.nodes):
        if not sources.isdisjoint(node.output):
            sources.update(name for name in node.reads if name in carriers)
    later = network.downstream([states])
    candidates = [
        name
        for name in network.activations
        if name in sources
        and name not in later
        and all(np.prod(one.get(name, 0)) == np.prod(one[states][:2]) for one in working.probes)
    ]
    tensors = PartialSession(network, candidates)(working.row)
    for name in candidates:
        values = dict.fromkeys(tensors[name].ravel().tolist())
        if len(values) <= 2:
            return [Padding(name, float(value)) for value in values]
    raise Obstacle(_UNCLEAR_MASK)


def _value_carriers(network: Network) -> set[str]:
    """Name the tensors that depend on the inputs' values, and not just on their shapes."""
    carriers = {port.name for port in network.input_ports}
    for node in network.nodes:
        if node.op_type not in SHAPE_OPERATORS and not carriers.isdisjoint(node.reads):
            carriers.update(node.output)
    return carriers


def _real_tokens(run: PartialSession, padding: Padding, feeds: Tensors) -> np.ndarray:
    """Return whether each token is real, as (rows, tokens)."""
    rows = max(len(array) for array in feeds.values() if array.ndim)
    return np.asarray(run(feeds)[padding.tensor] == padding.real_value).reshape(rows, -1)


def _some_rows(working: WorkingModel, feeds: Tensors, rows: Sequence[int]) -> Tensors:
    """Return these rows of a batch, or all of it if the model takes no other number."""
    if len(working.probes) == 1 or any(port.fixed_batch for port in working.network.input_ports):
        return feeds
    return {name: array[list(rows)] if array.ndim else array for name, array in feeds.items()}


def _with_padding(
    working: WorkingModel,
    run: PartialSession,
    padding: Padding,
    reals: Sequence[np.ndarray],
) -> Tensors:
    """Return a long row, and one that has padding. If the sample has none, make some."""
    padded = [index for index, real in enumerate(reals) if not real.all()]
    index = max(padded or range(len(reals)), key=lambda index: reals[index].shape[1])
    lengths, width = reals[index].sum(axis=1), reals[index].shape[1]
    feeds = _some_rows(working, working.batches[index], [lengths.argmax(), lengths.argmin()])
    if padded:
        return feeds
    feeds = {name: array.copy() for name, array in feeds.items()}
    for name, array in feeds.items():
        if array.ndim == 2 and array.shape[1] == width:
            tail = array[-1, -max(width // 4, 1) :]
            tail[:] = np.logical_not(tail) if "mask" in name.lower() else 0
    if _real_tokens(run, padding, feeds).all():
        raise Obstacle(_UNCLEAR_MASK)
    return feeds


def _is_position_bias(mask: np.ndarray, is_real: np.ndarray) -> bool:
    """Say whether a mask treats real keys differently. Raise an `Obstacle` if it hides any."""
    if mask.ndim < 2 or mask.shape[-1] != len(is_real):
        return False  # It gives each row's length, or has one value for each query.
    mask = mask[..., is_real]
    # A matrix that is not square has a line for each row of the batch, and the first is checked.
    mask = mask[..., is_real, :] if mask.shape[-2] == len(is_real) else mask[..., :1, :]
    is_bias = len(np.unique(mask)) > 2
    first = mask.reshape(-1, *mask.shape[-2:])[0]
    is_allowed = first > _HIDDEN if is_bias else first == first[0, 0]
    if not is_allowed.all():
        is_causal = len(first) > 1 and not np.triu(is_allowed, 1).any()
        raise Obstacle(CAUSAL if is_causal else WINDOWS)
    return is_bias


def _nodes_that_add(biases: Sequence[str], network: Network, stack: Stack) -> frozenset[str]:
    """Name the results of the nodes that add these biases to scores whose first axis has rows."""
    readers = [node for name in biases for node in network.readers[name]]
    adding = [node for node in readers if node.output[0] in stack.masking]
    are_plain = all(one.has_row_axis for one in stack.attentions) and all(
        node.op_type in ("Add", "Sub") for node in adding
    )
    if biases and (not are_plain or any(node.op_type.endswith("Attention") for node in readers)):
        raise Obstacle(POSITION_BIAS)
    return frozenset(node.output[0] for node in adding)


def _compare_with_simulation(working: WorkingModel, checked: CheckedStack, feeds: Tensors) -> None:
    network = working.network
    names = list(working.scored) or network.main_outputs
    tolerance = _TOLERANCES[min(checked.states_type.itemsize, checked.scores_type.itemsize)]

    def outputs(*edits: Edit) -> np.ndarray:
        try:
            tensors = PartialSession(apply_edits(network, *edits), names)(feeds)
        except UserError:
            raise Obstacle(_MISREAD) from None
        return np.concatenate([np.ravel(tensors[name]) for name in names]).astype(np.float64)

    def check(found: np.ndarray, expected: np.ndarray, reason: str) -> None:
        limit = tolerance * np.linalg.norm(expected)
        if found.shape != expected.shape or not np.linalg.norm(found - expected) <= limit:
            raise Obstacle(reason)

    simulate = functools.partial(rewriting.simulate_merge, checked, _TRIAL_RULE)
    if checked.padding:  # With a share of 1, only the states of the padding change.
        unchanged = outputs(functools.partial(simulate, 1.0))
        check(unchanged, outputs(), "its outputs depend on the padding of a row")
    merge = functools.partial(rewriting.merge_tokens, checked, {0: _TRIAL_SHARE}, _TRIAL_RULE)
    check(outputs(merge), outputs(functools.partial(simulate, _TRIAL_SHARE)), _MISREAD)
