"""A schedule as the body of a C function, which calls the runner in launch.h.j2."""

from gemmgen.codegen.evaluation import packing_code
from gemmgen.codegen.expressions import C, Printer
from gemmgen.codegen.gemm import NARROW_INDEX_LIMIT
from gemmgen.codegen.schedule import FIRST_GROUP, Argument, Schedule

# In the order of the arrays in gemmgen_call_.
_BUFFERS = ("a", "b", "c", "workspace", "counter")
_SCALARS = ("alpha", "beta", "one")

# What each symbol is in C. A call has one product, and one stride of each matrix is its pitch.
_SYMBOLS = {"batch0": "1"} | {side: f"(cl_long)call->{side}" for side in "mnk"}
for _i, _x in enumerate("abc"):
    _SYMBOLS |= dict.fromkeys((f"{_x}_row", f"{_x}_column"), f"(cl_long)call->pitch[{_i}]")
    _SYMBOLS |= {f"{_x}_offset": f"(cl_long)call->offset[{_i}]", f"{_x}_batch0": "0"}


def c_body(schedule: Schedule) -> str:
    show = Printer(C, _SYMBOLS)

    def typed(x: Argument) -> tuple[str, str]:
        for letter, slots in (("b", _BUFFERS), ("s", _SCALARS)):
            if x.slot in slots:
                return letter, str(slots.index(x.slot))
        return packing_code(x, schedule.wide), _SYMBOLS[x.slot] if x.slot else show(x.value)

    lines = ["(void)split_k;"]
    if not schedule.wide:
        indices = [*map(show, schedule.indices), *(_SYMBOLS[f"{x}_offset"] for x in "abc")]
        too_far = " || ".join(f"{index} >= {NARROW_INDEX_LIMIT}" for index in indices)
        lines += [f"if ({too_far})", "    return CL_INVALID_BUFFER_SIZE;"]
    assert schedule.counters in (0, 1), "the runner has one counter"
    temporaries = f"{show(schedule.workspace_bytes)}, {schedule.counters}"
    lines.append(f"cl_int error = gemmgen_allocate_(call, {temporaries});")
    for i, launch in enumerate(schedule.launches):
        letters, values = zip(*map(typed, launch.arguments), strict=True)
        first, groups = FIRST_GROUP.name, show(launch.groups)
        step = groups if launch.groups_at_once is None else show(launch.groups_at_once)
        width, height = (*launch.local_size, 1)[:2]
        sizes = f"(left < {step} ? left : {step}) * {width}, {0 if launch.any_size else width}"
        lines += [
            f"for (cl_long {first} = 0; !error && {first} < {groups}; {first} += {step}) {{",
            f"    const cl_long left = {groups} - {first}, values[] = {{{', '.join(values)}}};",
            f'    error = gemmgen_launch_(call, kernels[{i}], "{"".join(letters)}", values,',
            f"                            {sizes}, {height});",
            "}",
        ]
    assignments = (f"const cl_long {name} = {text};" for text, name in show.assignments.items())
    return "\n".join([*assignments, *lines, "return error;"])
