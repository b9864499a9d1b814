"""Turning LLVM IR into functions that XLA knows by name. The machine code is kept beside JAX's compiled programs."""

import contextlib
import ctypes
import functools
import hashlib
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from canter.kernels.xla.ir import Module

_lock = threading.Lock()
_engines: dict[str, Any] = {}  # Each owns the memory that its code is in.


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@functools.cache
def vector_lanes() -> int:
    """The floats in a vector register, or 0 unless this CPU has fused multiply-adds and masked loads."""
    features = _llvm().get_host_cpu_features()
    return 16 if features.get("avx512f") else 8 if features.get("avx2") and features.get("fma") else 0


def register(prefix: str, handlers: Sequence[str], define: Callable[[Module], None]) -> None:
    """Make each of the `handlers` that `define` writes an FFI target named `prefix_handler`, once."""
    with _lock:
        if prefix in _engines:
            return
        define(module := Module())
        llvm = _llvm()
        cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(cpu, features, opt=2, codemodel="jitdefault", jit=True)
        origin = repr((str(module), llvm.get_process_triple(), cpu, features, llvm.llvm_version_info))
        code = _cached(origin, lambda: _compile(str(module), machine))
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        for name in handlers:
            function = ctypes.CFUNCTYPE(None)(engine.get_function_address(name))
            jax.ffi.register_ffi_target(f"{prefix}_{name}", jax.ffi.pycapsule(function), platform="cpu")
        _engines[prefix] = engine


def _compile(text: str, machine: Any) -> bytes:
    llvm = _llvm()
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _cached(origin: str, make: Callable[[], bytes]) -> bytes:
    """A file starts with its code's digest, so one that is damaged or half written is never run."""
    if not (folder := jax.config.values["jax_compilation_cache_dir"]):
        return make()
    path = Path(folder, f"canter-kernel-{hashlib.sha256(origin.encode()).hexdigest()}")
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    code = make()
    with contextlib.suppress(OSError):
        path.write_bytes(hashlib.sha256(code).digest() + code)
    return code
