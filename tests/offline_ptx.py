"""Compiles NVIDIA kernels without a GPU: clang makes the PTX, and ptxas assembles it."""

import re
import subprocess

# Stand-ins for the OpenCL built-ins that NVIDIA's driver would link in.
BUILT_INS = """
#define asm __asm__
#define THREAD(axis) (axis ? __nvvm_read_ptx_sreg_tid_y() : __nvvm_read_ptx_sreg_tid_x())
#define get_local_id(axis) ((size_t)THREAD(axis))
#define get_group_id(axis) ((size_t)__nvvm_read_ptx_sreg_ctaid_x())
#define get_num_groups(axis) ((size_t)__nvvm_read_ptx_sreg_nctaid_x())
#define get_global_id(axis) (get_group_id(0) * __nvvm_read_ptx_sreg_ntid_x() + get_local_id(0))
#define barrier(flags) __syncthreads()
#define __NV_CL_C_VERSION 120
#define fabs __builtin_elementwise_abs
#define vload_half(i, p) __builtin_load_halff(p)
#define min __builtin_elementwise_min
#define max __builtin_elementwise_max
#define clamp(x, low, high) min(max(x, low), high)
#define upsample(high, low) ((ulong)(high) << 32 | (low))
#define atomic_max(p, x) __sync_fetch_and_umax(p, x)
#define vload2(i, p) ((float2)((p)[0], (p)[1]))
#define vload4(i, p) ((float4)((p)[0], (p)[1], (p)[2], (p)[3]))
#define vstore2(v, i, p) ((p)[0] = (v).x, (p)[1] = (v).y)
#define vstore4(v, i, p) (vstore2((v).lo, 0, p), vstore2((v).hi, 0, (p) + 2))
#define vstore_half_rte(v, i, p) __builtin_store_halff(v, p)
#define vstore_half2_rte(v, i, p) (vstore_half_rte((v).x, 0, p), vstore_half_rte((v).y, 0, (p) + 1))
"""


def ptx_of(launch):
    flags = "-xcl -cl-std=CL1.2 --target=nvptx64-nvidia-nvcl -march=sm_80 -O3 -S -o - -"
    source = BUILT_INS + launch.kernel.source
    result = subprocess.run(["clang", *flags.split()], input=source.encode(), capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    # Make the header what NVIDIA's compiler writes, and drop the functions that it inlined.
    ptx = re.sub(
        r"\.version .*\n\.target sm_80", ".version 8.7\n.target sm_90", result.stdout.decode()
    )
    ptx = re.sub(r"(?ms)^\.visible \.func.*?^}$|^\.(extern )?\.?func.*?^;$", "", ptx)
    size = ", ".join(map(str, (*launch.local_size, 1, 1)[:3]))
    ptx = re.sub(r"(?s)(\.entry .*?\n\)\n)", rf"\1.reqntid {size}\n", ptx).encode()
    return launch.kernel.rewrite(ptx) if launch.kernel.rewrite else ptx


def assemble(ptx, folder):
    """What ptxas reports."""
    (folder / "kernel.ptx").write_bytes(ptx)
    # Only for this target does ptxas allow as much static local memory as the driver does.
    command = ["ptxas", "-v", "-arch=sm_90a", "kernel.ptx", "-o", "kernel.cubin"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr
