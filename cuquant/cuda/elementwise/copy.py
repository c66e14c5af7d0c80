"""Plans copies between any layout and a dense one."""

from math import gcd, prod

from cuquant.core.arrays import VALUE_DTYPES, VECTOR_BYTES, Layout, Shape, ceil_div
from cuquant.cuda.elementwise import drivers
from cuquant.cuda.runtime.params import Buffer, Struct, divider, struct
from cuquant.cuda.runtime.plan import Plan, kernel

THREADS = 256
ITEMS = 4  # a thread
NARROWEST_TRANSPOSE = 32  # narrower matrices would leave most of a patch idle
_ITEM_TYPES = {1: "u8", 2: "u16", 4: "u32", 8: "u64", 16: "Words<4>"}


def gather(plan: Plan, view: Buffer, layout: Layout, dense: Buffer) -> None:
    if stored := _transposed_shape(layout):
        _transpose(plan, view.reshape(*stored), dense)
    else:
        _copy(plan, view, layout, dense, scatters=False)


def scatter(plan: Plan, dense: Buffer, view: Buffer, layout: Layout) -> None:
    if stored := _transposed_shape(layout):
        matrices, rows, width = stored
        _transpose(plan, dense.reshape(matrices, width, rows), view)
    else:
        _copy(plan, view, layout, dense, scatters=True)


def copy(plan: Plan, source: Buffer, target: Buffer) -> None:
    layout = Layout(*source.spec, source.spec.dense_strides, source.dtype.itemsize, device=0)
    gather(plan, source, layout, target)


def aligned(plan: Plan, source: Buffer, alignment: int) -> Buffer:
    """`source`, or a copy if its address is not a multiple of `alignment`."""
    if source.misalignment % alignment == 0:
        return source
    target = plan.scratch(*source.spec)
    copy(plan, source, target)
    return target


def _transposed_shape(layout: Layout) -> Shape | None:
    """The shape in memory of a view that is dense matrices of values, each transposed."""
    steps, size = _merged(layout.steps), layout.dtype.itemsize
    if len(steps) < 2 or layout.dtype not in VALUE_DTYPES or layout.misalignment:
        return None
    *batch, (width, _), (rows, _) = steps
    matrices = prod(length for length, _ in batch)
    expected = [(matrices, rows * width * size)] * bool(batch) + [
        (width, size),
        (rows, width * size),
    ]
    fills_patches = min(rows, width) >= NARROWEST_TRANSPOSE and layout.spec.size
    return (matrices, rows, width) if fills_patches and steps == expected else None


def _transpose(plan: Plan, matrices: Buffer, target: Buffer) -> None:
    drivers.transpose(plan, drivers.load(matrices), drivers.store(target), (1, 2))


def _copy(plan: Plan, view: Buffer, layout: Layout, dense: Buffer, scatters: bool) -> None:
    if not dense.size:
        return
    *outer, (run_bytes, _) = _merged([*layout.steps, (layout.dtype.itemsize, 1)])
    item = gcd(VECTOR_BYTES, layout.misalignment, run_bytes, *(stride for _, stride in outer))
    steps = _merged([*outer, (run_bytes // item, item)])
    axes = tuple(
        struct("Axis", length=divider(length), stride=stride) for length, stride in reversed(steps)
    )
    count = prod(length for length, _ in steps)
    plan.launch(
        kernel("copy.cu", "strided_copy", _ITEM_TYPES[item], len(axes), scatters, ITEMS),
        ceil_div(count, THREADS * ITEMS),
        THREADS,
        view,
        Struct("Axes", axes),
        dense,
        count,
    )


def _merged(steps: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Join neighbouring axes wherever one runs on into the next."""
    merged = steps[:1]
    for length, stride in steps[1:]:
        outer_length, outer_stride = merged[-1]
        if length == 1 and stride != 1:
            continue
        if outer_stride == length * stride:
            merged[-1] = (outer_length * length, stride)
        else:
            merged.append((length, stride))
    return merged
