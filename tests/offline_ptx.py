"""Compiles NVIDIA kernels without a GPU: clang makes the PTX, and ptxas assembles it."""

import re
import subprocess
from importlib import metadata

from kernel_cases import NVIDIA_LOCAL_KIB

_PTXAS_PACKAGE = "nvidia-cuda-nvcc"
_PTX_VERSION = "8.7"  # The first that knows sm_120.
_PORTABLE_LOCAL_BYTES = 48 * 1024
_LOCAL_ARRAY = re.compile(rb"(\.shared \.align \d+ \.b8 \S+)\[(\d+)\]")

# Stand-ins for the OpenCL built-ins that NVIDIA's driver would link in. Nothing runs them, so
# erf and exp need only the right types.
_SCALAR_BUILT_INS = """
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define asm __asm__
#define THREAD(axis) (axis ? __nvvm_read_ptx_sreg_tid_y() : __nvvm_read_ptx_sreg_tid_x())
#define get_local_id(axis) ((size_t)THREAD(axis))
#define get_group_id(axis) ((size_t)__nvvm_read_ptx_sreg_ctaid_x())
#define get_num_groups(axis) ((size_t)__nvvm_read_ptx_sreg_nctaid_x())
#define get_global_id(axis) (get_group_id(0) * __nvvm_read_ptx_sreg_ntid_x() + get_local_id(0))
#define barrier(flags) __syncthreads()
#define __NV_CL_C_VERSION 120
#define fabs __builtin_elementwise_abs
#define min __builtin_elementwise_min
#define max __builtin_elementwise_max
#define clamp(x, low, high) min(max(x, low), high)
#define select(no, yes, condition) ((condition) ? (yes) : (no))
#define isnan(x) ((x) != (x))
#define erf(x) ((x) * (x))
#define exp(x) ((x) * (x))
#define upsample(high, low) ((ulong)(high) << 32 | (low))
#define atomic_max(p, x) __sync_fetch_and_umax(p, x)
#define vload_half(i, p) __builtin_load_halff((p) + (i))
#define vstore_half_rte(v, i, p) __builtin_store_halff(v, (p) + (i))
"""


def _built_ins():
    lines = [_SCALAR_BUILT_INS]
    types = ("ushort", "uint", "float", "double")
    lines += [f"#define convert_{type}(x) (({type})(x))" for type in types]
    for n in (2, 4, 8):
        each = f'_Pragma("unroll") for (int e_ = 0; e_ < {n}; e_++)'
        lines += [f"#define convert_{x}{n}(v) __builtin_convertvector(v, {x}{n})" for x in types]
        # Unlike *p, the value of a comma expression has no qualifiers.
        vector = f"typedef __typeof__((0, *(p))) V __attribute__((ext_vector_type({n}))); V"
        at = f"(i) * {n} + e_"
        for name, body in {
            f"vload{n}(i, p)": f"{vector} v_; {each} v_[e_] = (p)[{at}]; v_;",
            f"vload_half{n}(i, p)": f"float{n} v_; {each} v_[e_] = vload_half({at}, p); v_;",
            f"vstore{n}(v, i, p)": f"{each} (p)[{at}] = (v)[e_];",
            f"vstore_half{n}_rte(v, i, p)": f"{each} vstore_half_rte((v)[e_], {at}, p);",
        }.items():
            lines.append(f"#define {name} ({{ {body} }})")
    return "\n".join([*lines, ""])


def assemble(kernel, target, folder):
    """What ptxas reports on `kernel` for `target`, such as "sm_80". Fails if ptxas is missing."""
    ptx = _ptx_of(kernel, target)
    architecture = re.search(rb"(?m)^\.target (\w+)", ptx)[1].decode()
    local_bytes = sum(int(size) for _, size in _LOCAL_ARRAY.findall(ptx))
    assert local_bytes <= 1024 * NVIDIA_LOCAL_KIB[int(target.removeprefix("sm_"))]
    if local_bytes > _PORTABLE_LOCAL_BYTES and not architecture.endswith("a"):
        # ptxas refuses arrays this large for such a target, though the H100's driver takes them.
        ptx = _LOCAL_ARRAY.sub(rb"\1[1024]", ptx)
    (folder / "kernel.ptx").write_bytes(ptx)
    command = [_ptxas(), "-v", f"-arch={architecture}", "kernel.ptx", "-o", "kernel.cubin"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert f"entry function '{kernel.name}'" in result.stderr
    return result.stderr


def _ptxas():
    """The pinned one: versions differ in the targets and the local memory that they accept."""
    try:
        return metadata.distribution(_PTXAS_PACKAGE).locate_file("nvidia/cu13/bin/ptxas")
    except metadata.PackageNotFoundError:
        raise AssertionError("ptxas is missing: pip install --editable '.[ptxas]'") from None


def _ptx_of(kernel, target):
    flags = "-xcl -cl-std=CL1.2 --target=nvptx64-nvidia-nvcl -march=sm_80 -O3 -w -S -o - -"
    source = _built_ins() + kernel.source
    result = subprocess.run(["clang", *flags.split()], input=source.encode(), capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    # Make the header what NVIDIA's compiler writes, and drop the functions that it inlined.
    header = f".version {_PTX_VERSION}\n.target {target}"
    ptx = re.sub(r"\.version .*\n\.target sm_80", header, result.stdout.decode())
    ptx = re.sub(r"(?ms)^\.visible \.func.*?^}$|^\.(extern )?\.?func.*?^;$", "", ptx)
    size = ", ".join(map(str, (*kernel.local_size, 1, 1)[:3]))
    ptx = re.sub(r"(?s)(\.entry .*?\n\)\n)", rf"\1.reqntid {size}\n", ptx).encode()
    return kernel.rewrite(ptx) if kernel.rewrite else ptx
