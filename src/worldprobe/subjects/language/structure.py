"""Finding a model's blocks, by what really runs on text."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor, nn

from worldprobe.core.layouts import Place
from worldprobe.errors import InputError
from worldprobe.subjects.hooks import around_calls


class BlockCall(NamedTuple):
    """Where a block gets its states among its `(args, kwargs)`, and a sample of its `output`."""

    states_at: Place
    output: Any


def stacks_of(model: nn.Module) -> dict[str, Sequence[nn.Module]]:
    """Every list of modules in `model`, by name."""
    lists = (nn.ModuleList, nn.Sequential)
    return {name: list(module) for name, module in model.named_modules() if isinstance(module, lists)}


def states_of(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output


def find_blocks(model: nn.Module, run: Callable[[], object], tokens: int) -> dict[nn.Module, BlockCall]:
    """The blocks in the order that they ran, each with its call. `run` passes one text of so many `tokens`."""
    name = type(model).__name__
    stacks = list(stacks_of(model).values())
    calls: list[tuple[nn.Module, Any]] = []
    places: dict[nn.Module, Place] = {}

    def begin(member: nn.Module, args: tuple, _: dict[str, Any]) -> None:
        places[member] = (0, 0) if args else (1, "hidden_states")

    with ExitStack() as hooks:
        # Each is watched alone, since one list may lie inside a member of another.
        for member in {member for stack in stacks for member in stack}:
            hooks.enter_context(around_calls([member], begin, lambda block, output: calls.append((block, output))))
        run()
    # A vision tower does not run on text, and a list of bare layers, such as projections, holds no blocks.
    sizes = {block: sum(weight.numel() for weight in block.parameters()) for block, _ in calls if _has_parts(block)}
    if not sizes:
        raise InputError(f"{name} runs no list of blocks, so it has no layers to read. Choose another model.")
    heaviest = max(stacks, key=lambda stack: sum(sizes.get(block, 0) for block in stack))
    # Some models keep their blocks in several lists.
    kinds = {type(block) for block in heaviest if block in sizes}
    calls = [(block, output) for block, output in calls if block in heaviest or type(block) in kinds]

    if (repeats := max(Counter(block for block, _ in calls).values())) > 1:
        raise InputError(
            f"{name} runs one block {repeats} times in a pass, so a layer cannot be told by its block. "
            "If you repeated a block, put a copy.deepcopy of it in each place. Otherwise choose another model."
        )
    shapes = {tuple(states.shape) if isinstance(states := states_of(output), Tensor) else () for _, output in calls}
    if len(shapes) > 1 or len(shape := min(shapes)) != 3 or shape[0] != 1 or shape[1] < tokens:
        raise InputError(
            f"The blocks of {name} do not pass on one state for each token: on one text of {tokens} tokens they give "
            f"{' and '.join(map(str, sorted(shapes)))}, where (1, {tokens}, width) is needed. Choose another model."
        )
    return {block: BlockCall(places[block], output) for block, output in calls}


def _has_parts(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def cache_slot(block: nn.Module, place: int) -> int:
    """Where a block keeps its keys and values. It stays the same when blocks before it are removed."""
    slots = (getattr(part, "layer_idx", None) for part in block.modules())
    return next((slot for slot in slots if isinstance(slot, int)), place)
