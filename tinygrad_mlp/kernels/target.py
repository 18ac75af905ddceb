"""The processor to compile for, and the LLVM pipeline from IR to object code."""

import functools
import os
from collections.abc import Sequence

lazy from llvmlite import binding


@functools.cache
def get_cpu() -> tuple[str, str]:
    """Return LLVM's CPU name and feature string: the host's, unless numba's variables override."""
    name = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
    try:
        features = "" if name == "generic" else binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot detect features on every platform
        features = ""
    if os.environ.get("NUMBA_ENABLE_AVX") == "0":
        features = features.replace("+avx", "-avx")
    return name, os.environ.get("NUMBA_CPU_FEATURES", features)


@functools.cache
def get_vector_bytes() -> int:
    """Return the size of a vector register: 64 for AVX-512, 32 for AVX, 16 for SSE and NEON."""
    features = get_cpu()[1].split(",")
    return 64 if "+avx512f" in features else 32 if "+avx" in features else 16


def create_target_machine() -> binding.TargetMachine:
    """Return a code generator whose output LLVM's just-in-time linker can load."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    relocation = {"x86": "static", "ppc": "pic"}.get(target.name[:3], "default")
    name, features = get_cpu()
    return target.create_target_machine(name, features, opt=3, reloc=relocation, jit=True)


def compile_object(llvm_ir: str, name: str, symbol: str, speed_level: int) -> bytes:
    """Optimize `llvm_ir` at `speed_level` and return its object code.

    The function `name` is exported as `symbol`. Every other definition becomes private, so that
    LLVM can inline it or delete it.
    """
    machine, module = create_target_machine(), binding.parse_assembly(llvm_ir)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if value.name == name:
            value.name = symbol
        elif not value.is_declaration and not value.name.startswith("llvm."):
            value.linkage = "internal"
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=speed_level)
    options.loop_vectorization, options.slp_vectorization = True, False
    pass_builder = binding.create_pass_builder(machine, options)
    pass_builder.getModulePassManager().run(module, pass_builder)
    _check_self_contained([value.name for value in module.functions if value.is_declaration])
    return bytes(machine.emit_object(module))


def _check_self_contained(external_symbols: Sequence[str]) -> None:
    """Reject code that a process without numba could not link: LLVM would abort that process."""
    if missing := [name for name in external_symbols if name.startswith(("numba", "NRT_"))]:
        raise TypeError(
            f"The function needs numba's runtime ({', '.join(missing)}), probably because it "
            "allocates an array. Allocate the array in the caller and pass it as an argument."
        )
