"""Give a model's linear layers and experts the format that its user will load them in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

from inductor_rocm.tools import packed_layers
from inductor_rocm.tools.named.configs import Config

# By a `quantization_config`'s method, and then by its bits.
_FORMATS = {
    "awq": {4: "awq"},
    "bitsandbytes": {4: "nf4", 8: "int8"},
    "compressed-tensors": {4: "compressed-tensors"},
    "fp8": {8: "fp8-blocks"},
    "gptq": {4: "gptq", 8: "gptq-int8"},
    "mxfp4": {4: "mxfp4"},
}


def format_of(config: Config) -> tuple[str | None, list[str]]:
    """Return the format that a quantised model's config names, and what to say of that."""
    if not isinstance(settings := config.get("quantization_config"), dict):
        return None, []
    method = str(settings.get("quant_method", "bitsandbytes")).lower()
    groups: list[Config] = [*(settings.get("config_groups") or {}).values(), {}]
    bits = settings.get("bits") or (groups[0].get("weights") or {}).get("num_bits")
    by_bits = _FORMATS.get(method, {})
    if name := by_bits.get(
        bits or (8 if settings.get("load_in_8bit") else min(by_bits, default=0))
    ):
        return name, [f"Its config names {method}, which is taken as `--weights {name}`."]
    return None, [
        f"Its config names {method}, which is not followed. Choose the nearest --weights."
    ]


def pack_all(
    model: nn.Module, name: str, left_dense: Sequence[nn.Module]
) -> tuple[dict[str, int], list[str]]:
    """Return the bytes that each packed parameter now takes, by its old name, and some notes."""
    sizes, unsuited = {}, 0
    for path, module, parameter, is_transposed in list(_matrices(model, left_dense)):
        weight = module.get_parameter(parameter)
        if not packed_layers.suits(weight.mT if is_transposed else weight, name):
            unsuited += 1
            continue
        packed_layers.pack(module, parameter, name, is_transposed=is_transposed)
        stored = module.get_submodule(f"parametrizations.{parameter}").parameters()
        sizes[f"{path}.{parameter}".lstrip(".")] = sum(each.nbytes for each in stored)
    note = f"{len(sizes)} weights are in {name}. Embeddings, norms and the output head are not"
    note += f", nor are {unsuited} whose sizes do not suit that format." if unsuited else "."
    return sizes, [note]


def _matrices(
    model: nn.Module, left_dense: Sequence[nn.Module]
) -> Iterator[tuple[str, nn.Module, str, bool]]:
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    for path, module in model.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            is_gpt2s = type(module).__name__ == "Conv1D"  # a linear layer, stored the other way
            is_linear = weight.dim() == 2 and (isinstance(module, nn.Linear) or is_gpt2s)
            is_experts = weight.dim() == 3 and len(weight) == getattr(module, "num_experts", None)
            if (is_linear or is_experts) and uses[id(weight)] == 1 and module not in left_dense:
                yield path, module, name, is_gpt2s or getattr(module, "is_transposed", False)
