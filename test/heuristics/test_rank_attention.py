"""`rank_attention` as a pure function. `test_rank_attention_builds.py` asks the compiler."""

import dataclasses
import random

import pytest
from nvidia_cards import H200

from inductor_rocm.cache.configs import decode_config, encode_config
from inductor_rocm.errors import InvalidValue, UnknownArch
from inductor_rocm.heuristics import head_parts, rank_attention
from inductor_rocm.heuristics.attention.problem import DTYPES, KERNELS, AttentionShape
from inductor_rocm.heuristics.attention.ranking import attention_ranking
from inductor_rocm.heuristics.chips import CHIPS
from inductor_rocm.heuristics.targets import find_target

PREFILL = {
    "batch": 2,
    "heads": 32,
    "seqlen_q": 4096,
    "seqlen_k": 4096,
    "head_dim": 128,
    "dtype": "bf16",
}
DECODE = {"kernel": "decode", "batch": 1, "kv_heads": 8, "seqlen_q": 1, "seqlen_k": 32768}
RDNA = [arch for arch, chip in CHIPS.items() if chip.matrix_unit == "wmma"]
TARGETS = pytest.mark.parametrize("target", [*map(find_target, CHIPS), H200], ids=lambda t: t.arch)


def rank(arch, **changes):
    return rank_attention(arch, **PREFILL | changes)


def tiles(configs):
    return [(config.block_m, config.block_n) for config in configs]


def test_head_parts():
    assert [head_parts(size) for size in (1, 80, 96, 112, 160, 512)] == [
        (16,),
        (64, 16),
        (64, 32),
        (128,),
        (128, 32),
        (512,),
    ]
    for size in range(1, 513):
        for fewest in (1, 2):
            parts = head_parts(size, fewest)
            assert all(part >= 16 and part & part - 1 == 0 for part in parts)
            assert sum(parts[:-1]) < size <= sum(parts) == sum(head_parts(size))
            assert len(parts) >= fewest or size <= 16


@TARGETS
def test_any_problem_gets_legal_configs(target):
    rng, chip = random.Random(target.arch), target.chip
    for kernel in KERNELS * 4:
        problem = {
            "batch": rng.choice([0, 1, 3, 2**40]),
            "heads": 12,
            "kv_heads": rng.choice([None, 1, 4]),
            "seqlen_q": rng.choice([0, 1, 17, 1000, 2**31]),
            "seqlen_k": rng.choice([0, 1, 77, 4096, 2**31]),
            "head_dim": rng.choice([512, rng.randint(1, 512)]),
            "value_dim": rng.choice([None, rng.randint(1, 512)]),
            "dtype": rng.choice(DTYPES),
            "causal": rng.random() < 0.5,
            "mask": rng.choice([None, "bool", "additive"]),
            "dropout": rng.random() < 0.5,
            "triton": rng.choice(["3.6.0", None]),
        }
        call = {name: value for name, value in problem.items() if name != "triton"}
        ranked = attention_ranking(target, AttentionShape(kernel=kernel, **call), problem["triton"])
        assert 0 < len(ranked) == len({each.config for each in ranked}), problem
        for config, shape, estimate in ranked:
            assert {config.block_m, config.block_n} <= {16, 32, 64, 128, 256}
            assert config.num_warps * chip.wave_size <= 1024
            assert shape.footprint.lds_bytes <= chip.lds_per_workgroup
            assert (config.splits - 1) * config.block_n < max(problem["seqlen_k"], 1)
            assert config.splits == 1 or kernel == "decode"
            assert config.num_stages == 1 or chip.tuned_stages
            assert not config.compiler_options() or chip.matrix_unit == "mfma"
            assert estimate.clocks > 0
        assert decode_config(encode_config(ranked[0].config)) == ranked[0].config


@TARGETS
def test_the_first_three_differ_in_more_than_settings(target):
    for head_dim in (64, 96, 128):
        assert len(set(tiles(rank(target, head_dim=head_dim)[:3]))) >= 2


@TARGETS
def test_decoding_fills_the_chip_and_splits_only_to_do_so(target):
    best = rank(target, **DECODE)[0]
    assert best.block_m == 16
    assert 8 * best.splits >= 0.75 * target.processors
    assert rank(target, **DECODE | {"batch": 4 * target.cus})[0].splits == 1


@TARGETS
def test_no_tile_outgrows_a_short_sequence(target):
    for kernel in KERNELS:
        assert tiles(rank(target, kernel=kernel, seqlen_q=9, seqlen_k=14))[0] == (16, 16)


@pytest.mark.parametrize("arch", RDNA)
def test_rdna_is_offered_the_tiles_that_wider_searches_found(arch):
    for head_dim in (64, 128):
        assert {(128, 32), (128, 64)} <= set(tiles(rank(arch, head_dim=head_dim)[:5]))
    assert {config.num_stages for config in rank(arch, **DECODE)} == {1}


def test_few_heads_get_smaller_tiles():
    assert rank("gfx942", batch=1, heads=2)[0].block_m < rank("gfx942")[0].block_m


def test_only_gfx950_gets_four_stages():
    assert 4 in [config.num_stages for config in rank("gfx950")[:3]]
    deepest = {arch: max(config.num_stages for config in rank(arch)) for arch in CHIPS}
    assert [arch for arch, stages in deepest.items() if stages > 3] == ["gfx950"]


@pytest.mark.parametrize(
    ("head_dim", "triton", "key_parts"),
    [(128, "3.8", {2}), (128, "3.6", {2}), (80, "3.8", {1}), (16, "3.8", set())],
)
def test_four_stages_avoid_the_schedule_that_races(head_dim, triton, key_parts):
    ranked = rank("gfx950", head_dim=head_dim, triton=triton)
    assert {config.key_parts for config in ranked if config.num_stages == 4} == key_parts
    assert {config.key_parts for config in ranked if config.num_stages < 4} == {1}


def test_a_chip_is_ranked_by_its_capabilities():
    target = find_target("gfx1201")
    renamed = dataclasses.replace(target, chip=dataclasses.replace(target.chip, arch="gfx1299"))
    assert rank(renamed) == rank(target)


def test_where_every_config_spills_the_list_is_short():
    assert len(rank("gfx1100", kernel="dkdv", head_dim=512)) <= 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": "int8"}, "unknown dtype 'int8' for attention"),
        ({"kernel": "foward"}, "did you mean"),
        ({"mask": True}, "unknown mask"),
        ({"head_dim": 513}, "head_dim must be a whole number from 1 to 512"),
        ({"value_dim": 0}, "value_dim"),
        ({"seqlen_k": 1.5}, "seqlen_k must be a whole number"),
        ({"batch": -1}, "batch"),
        ({"kv_heads": 5}, "multiple of kv_heads"),
        ({"kv_heads": 0}, "multiple of kv_heads"),
        ({"dropout": 0.1}, "dropout must be True or False"),
        ({"triton": 3.8}, "3.6.0"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(InvalidValue, match=message):
        rank("gfx942", **changes)
    with pytest.raises(UnknownArch):
        rank("gfx94")
