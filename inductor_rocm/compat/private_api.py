"""Fail by name where torch or Triton lacks something private that we rely on.

Most such things fail by themselves, as we import or call them, and `named` rewords that error.
`_CHECKED` has those whose absence would pass in silence, and `require` looks for them beforehand.
"""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import re
import sys
import traceback
import types
from collections.abc import Iterator, Mapping

from inductor_rocm.errors import InductorRocmError, MissingSeam, causes
from inductor_rocm.support import dependencies

# Each owner's attributes. A test makes sure that every patch and every override is here.
_CHECKED: Mapping[str, str] = {
    # What we replace or override. Ours would simply never be called.
    "torch._decomp.decompositions_for_rng": "extra_random_decomps",
    "torch._dynamo.convert_frame": "_compile",
    "torch._dynamo.device_interface:CpuInterface": "raise_if_triton_unavailable",
    "torch._dynamo.eval_frame": "get_compiler_fn",
    "torch._dynamo.pgo": "_CODE_STATE",
    "torch._dynamo.source:TensorPropertySource": "reconstruct",
    "torch._dynamo.variables.builder:VariableBuilder": "_wrap",
    "torch._functorch._aot_autograd.collect_metadata_analysis": "ViewMetaSequence",
    "torch._functorch.partitioners": "has_recomputable_rng_ops",
    "torch._meta_registrations": "_meta_grouped_mm_common",
    "torch._inductor.async_compile:AsyncCompile": "triton use_process_pool",
    "torch._inductor.bounds:ValueRangeAnalysis": "_default truncdiv",
    "torch._inductor.choices:InductorChoices": (
        "can_fuse can_fuse_vertical get_flex_attention_bwd_configs get_flex_attention_fwd_configs "
        "get_config_heuristics get_flex_decode_configs"
    ),
    "torch._inductor.codecache": "write",
    "torch._inductor.codegen.triton:TritonKernel": (
        "device_assert_async gen_common_triton_imports reduction sort"
    ),
    "torch._inductor.codegen.triton:TritonOverrides": "floordiv mod neg truncdiv",
    "torch._inductor.codegen.triton:TritonScheduling": (
        "can_fuse_horizontal can_fuse_vertical codegen_combo_kernel codegen_mix_order_reduction "
        "codegen_node codegen_template get_backend_features"
    ),
    "torch._inductor.codegen.wrapper:PythonWrapperCodegen": "codegen_input_size_asserts create",
    "torch._inductor.compile_fx": (
        "get_input_idxs_to_check min_cut_rematerialization_partition partition_fn"
    ),
    "torch._inductor.decomposition": "decompositions fast_random_decomps",
    "torch._inductor.fx_passes.joint_graph": "remove_no_ops",
    "torch._inductor.fx_passes.post_grad": "remove_noop_ops",
    "torch._inductor.graph": "should_assume_input_aligned",
    "torch._inductor.graph:GraphLowering": "is_unspec_arg",
    "torch._inductor.custom_graph_pass:CustomGraphPass": "uuid",
    "torch._inductor.index_propagation:IndexPropagation": (
        "fallback materialize_expr propagate_sympy"
    ),
    "torch._inductor.ir": "is_cpu is_gpu",
    "torch._inductor.ir:Buffer": "decide_layout get_defining_op should_allocate",
    "torch._inductor.ir:ExternKernel": "codegen",
    "torch._inductor.ir:FlexibleLayout": "allow_indexing",
    "torch._inductor.ir:IRNode": "get_free_symbol_uses get_operation_name",
    "torch._inductor.ir:Loops": "has_large_inner_fn inner_fn_opcount",
    "torch._inductor.ir:OperationBuffer": "get_outputs",
    "torch._inductor.ir:Reduction": "create",
    "torch._inductor.kernel.flex.flex_decoding": "get_split_k",
    "torch._inductor.lowering": "_max_pool_with_offsets",
    "torch._inductor.metrics": "generated_kernel_count",
    "torch._inductor.ops_handler:DefaultHandler": (
        "_default check_bounds device_assert_async index_expr indirect_indexing load load_seed "
        "masked reduction store store_reduction"
    ),
    "torch._inductor.ops_handler:OpCounterCSE": "_update_count getvalue",
    "torch._inductor.pattern_matcher:PatternMatcherPass": "apply",
    "torch._inductor.runtime.hints:DeviceProperties": "create",
    "torch._inductor.runtime.triton_helpers": "set_driver_to_cpu set_driver_to_gpu",
    "torch._inductor.runtime.triton_heuristics": "_num_warps cached_autotune check_autotune_cache",
    "torch._inductor.runtime.triton_heuristics:CachingAutotuner": "_make_launchers bench run",
    "torch._inductor.scheduler": "is_gpu",
    "torch._inductor.scheduler:BaseSchedulerNode": "is_cpu",
    "torch._inductor.scheduler:Scheduler": "update_zero_dim_cpu_tensor",
    "torch._inductor.select_algorithm:TritonTemplate": "_template_from_string kernel_type",
    "torch._inductor.select_algorithm:TritonTemplateKernel": "index_dtype jit_lines store",
    "torch._subclasses.fake_impls": "op_implementations_dict",
    "torch._subclasses.fake_tensor:FakeTensorMode": "dispatch supports_higher_order_operators",
    "torch.compiler": "_is_compiling_flag",
    "torch.fx:Interpreter": "run_node",
    "torch.fx.experimental.sym_node:SymNode": "int_floordiv",
    "torch.utils._python_dispatch:TorchDispatchMode": "supports_higher_order_operators",
    "torch.utils._triton": "has_triton triton_hash_with_backend",
    "triton.backends.amd.compiler:HIPBackend": "make_llir make_ttgir",
    "triton.compiler:CompiledKernel": "_init_handles run",
    "triton.compiler.code_generator:CodeGenerator": (
        "call_Function generic_visit visit visit_Constant"
    ),
    "triton.knobs:amd": "use_buffer_ops",
    "triton.language.semantic:TritonSemantic": (
        "add atom_red_typechecking_impl atomic_max atomic_min cast dot equal greater_equal "
        "greater_than less_equal less_than load mul not_equal scalar_constant store sub truediv"
    ),
    "triton.runtime.jit:JITCallable": "parse",
    "triton.runtime.jit:JITFunction": "cache_key",
    # The options that Inductor sets for us, or that we would otherwise take to be obsolete.
    "torch._inductor.config": (
        "cpu_backend force_layout_optimization layout_optimization shape_padding"
    ),
    # What builds and times a candidate. The tuner would blame the candidate, and keep the library.
    "torch.cuda": "_sleep",
    "triton.backends.compiler": "GPUTarget",
    "triton.compiler": "ASTSource CompiledKernel",
    "triton.runtime.cache": "triton_key",
}
# What every launch of a HIP kernel calls. A CPU build of torch has neither.
_CHECKED_IN_GPU_BUILDS: Mapping[str, str] = {
    "torch._C": "_cuda_getCurrentRawStream _cuda_getDevice",
}

# These only pass on a request for an attribute, so the one who asked is their caller.
_GO_BETWEENS = ("contextlib", "torch.utils._config_module")
_WRONG_ARGUMENTS = re.compile(r"([\w.<>]+)\(\) (?:got an unexpected|got multiple|missing|takes) .*")


def require() -> None:
    """Raise unless we can generate code with the installed torch and Triton."""
    dependencies.require_torch()
    dependencies.require_triton()
    if absent := missing():
        raise lacking(f"{', '.join(absent)}, which this installation lacks")


@functools.cache
def missing() -> list[str]:
    """The names in `_CHECKED` that are not there."""
    import torch

    checked = {**_CHECKED, **(_CHECKED_IN_GPU_BUILDS if torch.backends.cuda.is_built() else {})}
    absent = []
    for owner, attributes in checked.items():
        name = owner.replace(":", ".")
        try:
            found = pkgutil.resolve_name(owner if ":" in owner else f"{owner}:")
        except (ImportError, AttributeError):
            absent.append(name)
        else:
            absent += [f"{name}.{each}" for each in attributes.split() if not hasattr(found, each)]
    return absent


@contextlib.contextmanager
def named() -> Iterator[None]:
    """Turn a failed import, attribute or call between this package and torch into `MissingSeam`."""
    try:
        yield
    except Exception as error:
        for cause in causes(error):
            if isinstance(cause, InductorRocmError):
                break
            if need := _need(cause):
                dependencies.require_torch()  # if it is absent or too old, that is the better error
                raise lacking(need) from cause
        raise


def _need(error: BaseException) -> str | None:
    """Say what we wanted of torch or Triton, if that is why `error` was raised."""
    raiser = _raising_module(error)
    if isinstance(error, TypeError) and (match := _WRONG_ARGUMENTS.fullmatch(str(error))):
        callee = match[1]
        if _is_compat(raiser) and not _is_defined_here(callee):
            return f"{callee} to take other arguments: {error}"
        if _is_theirs(raiser) and _is_called_by_them(callee):
            return f"{raiser} to call our {callee} with other arguments: {error}"
    elif _is_compat(raiser) and (name := _absent_name(error)):
        return f"{name}, which this installation lacks"
    return None


def _absent_name(error: BaseException) -> str | None:
    if isinstance(error, ImportError) and _is_theirs(error.name):
        imported = re.match(r"cannot import name '(\w+)'", str(error))
        return f"{error.name}.{imported[1]}" if imported else error.name
    if not isinstance(error, AttributeError):
        return None
    if option := re.fullmatch(r"(torch\.[\w.]+) does not exist", str(error)):
        return option[1]
    if isinstance(error.obj, types.ModuleType):
        return f"{error.obj.__name__}.{error.name}" if _is_theirs(error.obj.__name__) else None
    kind = error.obj if isinstance(error.obj, type) else type(error.obj)
    base = next((base for base in kind.__mro__ if _is_theirs(base.__module__)), None)
    return f"{base.__module__}.{base.__qualname__}.{error.name}" if base else None


def _raising_module(error: BaseException) -> str:
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = frame.f_globals.get("__name__", "")
        if module not in _GO_BETWEENS and frame.f_code.co_name != "__getattr__":
            return module
    return ""


def _is_theirs(module: str | None) -> bool:
    return (module or "").partition(".")[0] in dependencies.TESTED


def _is_compat(module: str) -> bool:
    return module.startswith(("inductor_rocm.compat.", "inductor_rocm.codegen.inductor."))


def _is_defined_here(qualified_name: str) -> bool:
    head, ours = qualified_name.partition(".")[0], __name__.partition(".")[0]
    return any(
        getattr(vars(module).get(head), "__module__", None) == name
        for name, module in list(sys.modules.items())
        if name.startswith(f"{ours}.") and module is not None
    )


def _is_called_by_them(qualified_name: str) -> bool:
    """A function of ours. One that wraps theirs has its name."""
    owner, _, attribute = qualified_name.rpartition(".")
    return _is_defined_here(qualified_name) or any(
        key.endswith(f":{owner}") and attribute in names.split() for key, names in _CHECKED.items()
    )


def lacking(need: str) -> MissingSeam:
    """The error for a `need`, which completes "inductor_rocm needs"."""
    found = {name: dependencies.installed_version(name) for name in dependencies.TESTED}
    versions = " and ".join(
        f"{name} {found[name] or 'not at all'} (tested: {', '.join(tested)})"
        for name, tested in dependencies.TESTED.items()
    )
    if all(dependencies.is_tested(name, version or "") for name, version in found.items()):
        fix = "So this build differs from the release, or the fault is ours: please report it."
    else:
        fix = "Install a tested PyTorch, with the Triton that it brings, or upgrade inductor_rocm."
    return MissingSeam(
        f"inductor_rocm needs {need}. It found {versions}. {fix} Until then, use "
        "backend='inductor'."
    )
