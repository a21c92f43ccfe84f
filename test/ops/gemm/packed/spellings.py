"""Dequantisation as people write it. Each function gives N x K weights from its tensors."""

import torch
import torch.nn.functional as F
from harness import DEVICE

from inductor_rocm.ops.gemm.packed.formats import NF4_VALUES

N, K, GROUP = 24, 256, 64
G = K // GROUP
T = torch.float16
FP4 = [0.0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
SPELLINGS, UNREAD = {}, {}


def bits(*size, dtype=torch.uint8):
    count = torch.Size(size).numel() * dtype.itemsize
    return torch.randint(256, [count], dtype=torch.uint8, device=DEVICE).view(dtype).view(size)


def below(bound, *size, dtype=torch.uint8):
    return torch.randint(bound, size, device=DEVICE).to(dtype)


def scales(*size, dtype=T):
    return (torch.rand(size, device=DEVICE) / 16 + 1 / 64).to(dtype)


def fp8(*size, dtype=torch.float8_e4m3fn):
    return torch.randn(size, device=DEVICE).to(dtype)


def spelt(make, table=SPELLINGS):
    def register(function):
        table[function.__name__] = function, make
        return function

    return register


def nibbles():
    return bits(N, K // 2), scales(N, G)


def words():
    return bits(N, K // 8, dtype=torch.int32), scales(N, G)


def exponents():
    return bits(N, K // 2), below(8, N, K // 32) + 120


def scaled(values, scale):
    return (values.reshape(N, G, GROUP).to(T) * scale[..., None]).reshape(N, K)


def pairs(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1)


def constant(values, like, dtype=None):
    return torch.tensor(values, dtype=dtype, device=like.device)


@spelt(nibbles)
def stacked(packed, scale):
    return scaled(pairs(packed).to(torch.int8) - 8, scale)


@spelt(nibbles)
def high_first_by_division(packed, scale):
    values = torch.cat([(packed // 16)[..., None], (packed % 16)[..., None]], 2).view(N, K)
    return (values.float() - 7.5).to(T) * scale.repeat_interleave(GROUP, 1)


@spelt(nibbles)
def halves_of_a_row(packed, scale):
    return scaled(torch.cat([packed & 0xF, packed >> 4], 1).to(T) - 8, scale)


@spelt(nibbles)
def halves_of_a_group(packed, scale):
    packed = packed.view(N, G, GROUP // 2)
    return scaled(torch.cat([packed >> 4, packed - 16 * (packed >> 4)], 2), scale)


@spelt(lambda: (bits(N // 2, K), scales(N, G)))
def two_rows_to_a_byte(packed, scale):
    return scaled(torch.cat([packed >> 4, packed & 15]).to(T) - 8, scale)


@spelt(nibbles)
def signed_by_shifts(packed, scale):
    signed = packed.view(torch.int8)
    return scaled(torch.stack([signed << 4 >> 4, signed >> 4], -1), scale)


@spelt(nibbles)
def signed_by_where(packed, scale):
    values = pairs(packed).int()
    return scaled(torch.where(values > 7, values - 16, values), scale)


@spelt(nibbles)
def in_floating_point(packed, scale):
    high = torch.floor(packed.float() / 16)
    return scaled(torch.stack([packed.float() - 16 * high, high], -1) - 8, scale)


@spelt(nibbles)
def written_into_place(packed, scale):
    values = torch.empty(N, K, dtype=torch.int8, device=packed.device)
    values[:, 0::2], values[:, 1::2] = packed & 15, packed >> 4
    values -= 8
    return values.to(T) * scale[:, torch.arange(K, device=packed.device) // GROUP]


@spelt(nibbles)
def with_a_constant_factor(packed, scale):
    return scaled(pairs(packed).to(T) / 7.5 - 1, scale)


@spelt(nibbles)
def divided_by_its_scale(packed, scale):
    return ((8 - pairs(packed).to(T)).view(N, G, -1) / (scale[..., None] * 512)).view(N, K)


@spelt(nibbles)
def through_the_mantissa(packed, scale):
    return scaled((pairs(packed).to(torch.int16) | 0x6400).view(torch.half) - 1032, scale)


@spelt(nibbles)
def by_a_table_of_pairs(packed, scale):
    table = constant([[byte % 16 - 8, byte // 16 - 8] for byte in range(256)], packed, T)
    return scaled(F.embedding(packed.long(), table), scale)


@spelt(words)
def word_by_word_in_a_loop(packed, scale):
    values = torch.zeros(N, K, dtype=torch.int32, device=packed.device)
    for i in range(8):
        values[:, i::8] = (packed >> 4 * i) & 15
    return scaled((values - 8).to(torch.int8), scale)


@spelt(words)
def words_by_division(packed, scale):
    powers = 16 ** torch.arange(8, device=packed.device)
    return scaled(packed.long()[..., None].div(powers, rounding_mode="floor") % 16, scale)


@spelt(words)
def words_as_bytes(packed, scale):
    return scaled(pairs((packed ^ 0x08888888 ^ -(2**31)).view(torch.uint8)), scale)


@spelt(words)
def in_awqs_order(packed, scale):
    values = packed[..., None] >> torch.arange(0, 32, 4, device=packed.device) & 15
    return scaled(values[..., constant([0, 4, 1, 5, 2, 6, 3, 7], packed)], scale)


@spelt(lambda: (*words(), torch.arange(0, 32, 4, dtype=torch.int32, device=DEVICE)))
def with_its_shifts_in_a_buffer(packed, scale, shifts):
    return scaled((packed[..., None] >> shifts) & 15, scale)


@spelt(lambda: (bits(N, K // 16, dtype=torch.int64), scales(N, G)))
def in_long_words(packed, scale):
    return scaled(packed[..., None] >> torch.arange(0, 64, 4, device=packed.device) & 15, scale)


@spelt(lambda: (bits(N, K // 4), scales(N, G)))
def two_bits(packed, scale):
    return scaled(torch.stack([packed >> shift & 3 for shift in (6, 4, 2, 0)], -1) - 1.5, scale)


@spelt(lambda: (bits(N, K // 8), scales(N, G)))
def one_bit(packed, scale):
    masks = 2 ** torch.arange(8, device=packed.device)
    return scaled(torch.where(packed[..., None] & masks != 0, 1.0, -1.0), scale)


@spelt(lambda: (bits(N, K * 3 // 8), scales(N, G)))
def three_bits(packed, scale):
    a, b, c = packed.view(N, -1, 3).int().unbind(2)
    word = a + 256 * b + 65536 * c
    return scaled(word[..., None] >> torch.arange(0, 24, 3, device=packed.device) & 7, scale)


@spelt(lambda: (bits(N, K * 3 // 4), scales(N, G)))
def six_bits_by_a_sum(packed, scale):
    shifts = torch.arange(0, 24, 2, device=packed.device)
    word = (packed.view(N, -1, 3) << shifts[::4]).sum(2, keepdim=True)
    return scaled((word >> shifts[::3] & 63) - 32, scale)


@spelt(nibbles)
def padded_and_cut_again(packed, scale):
    values = F.pad(pairs(packed).to(T), (64, 0, 0, 2)).view(N + 2, G + 1, GROUP)[:N, 1:]
    return (values * scale.as_strided((N, G, GROUP), (G, 1, 0))).reshape(N, K)


@spelt(lambda: (*nibbles(), bits(N, G)))
def with_zeros_that_wrap_round(packed, scale, zeros):
    return scaled(pairs(packed).view(N, G, GROUP) - zeros[..., None], scale)


@spelt(lambda: (*nibbles(), scales(N, G)))
def with_an_offset(packed, scale, offset):
    values = pairs(packed).view(N, G, GROUP).to(T)
    return torch.addcmul(-8 * offset[..., None], values, scale[..., None]).view(N, K)


@spelt(lambda: (*nibbles(), scales(K) * 16))
def with_a_scale_for_each_input_too(packed, scale, by_input):
    return scaled(pairs(packed), scale) * by_input


@spelt(lambda: (bits(N, K // 2), scales(N, G, dtype=torch.float32).log()))
def with_a_scale_that_is_computed(packed, logarithm):
    return scaled(pairs(packed), logarithm.exp().to(T))


@spelt(lambda: (bits(3, N + 8, K // 2), scales(3, N + 8, G)))
def as_a_slice_of_a_stack(packed, scale):
    return scaled(pairs(packed[2, 5 : N + 5]), scale[2, 5 : N + 5])


@spelt(lambda: (bits(K // 2, N).T, scales(2 * G, N)[::2].T))
def with_other_strides(packed, scale):
    return scaled(pairs(packed), scale)


@spelt(lambda: (bits(N * K // 2 + 1)[1:].view(N, -1), scales(N * G + 1)[1:].view(N, G)))
def at_odd_addresses(packed, scale):
    return scaled(pairs(packed), scale)


def gptq_tensors():
    words = bits(K // 8, N, dtype=torch.int32), bits(G, N // 8, dtype=torch.int32)
    return *words, scales(G, N), below(G, K, dtype=torch.int32)


@spelt(gptq_tensors)
def gptq_in_any_order(packed, zeros, scale, groups):
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=packed.device)
    zeros = torch.bitwise_right_shift(zeros.unsqueeze(2).expand(-1, -1, 8), shifts).to(torch.int8)
    zeros = torch.bitwise_and(zeros, 15).reshape(scale.shape)
    values = torch.bitwise_right_shift(packed.unsqueeze(1).expand(-1, 8, -1), shifts[:, None])
    values = torch.bitwise_and(values.to(torch.int8), 15).reshape(K, N)
    return (scale[groups.long()] * (values - zeros.index_select(0, groups))).T


@spelt(lambda: (bits(N, K, dtype=torch.int8), scales(N, 3), bits(N, 3, dtype=torch.int8)))
def int8_in_groups_of_96(values, scale, zeros):
    scale, zeros = (each.repeat_interleave(96, 1)[:, :K] for each in (scale, zeros))
    return (values.int() - zeros.int()).to(T) * scale / 16


@spelt(nibbles)
def nf4_by_gather(packed, scale):
    table = constant(NF4_VALUES, packed).expand(N, 16)
    return scaled(table.gather(1, pairs(packed).long()), scale)


@spelt(lambda: (*nibbles(), torch.tensor(NF4_VALUES, device=DEVICE).to(T)))
def with_its_table_in_a_buffer(packed, scale, table):
    return scaled(table[pairs(packed).int()], scale)


@spelt(lambda: (*nibbles(), torch.randn(N, 16, device=DEVICE).to(T)))
def with_a_table_for_each_row(packed, scale, tables):
    return scaled(tables.gather(1, pairs(packed).long()), scale)


@spelt(nibbles)
def filled_in_by_masks(packed, scale):
    codes, values = pairs(packed), torch.zeros(N, K, device=packed.device)
    for code, value in enumerate(FP4):
        values[codes == code] = value
    return scaled(values, scale)


@spelt(nibbles)
def written_to_listed_columns(packed, scale):
    values, even = packed.new_empty(N, K), torch.arange(0, K, 2, device=packed.device)
    values[:, even], values[:, even + 1] = packed & 15, packed >> 4
    return scaled(values, scale)


@spelt(nibbles)
def in_groups_by_unfold(packed, scale):
    return (pairs(packed).unfold(1, GROUP, GROUP) * scale[..., None]).flatten(1)


@spelt(words)
def in_inverted_words(packed, scale):
    return scaled(~packed[..., None] >> torch.arange(0, 32, 4, device=packed.device) & 15, scale)


@spelt(nibbles)
def clamped_after_scaling(packed, scale):
    return scaled(pairs(packed), scale).clamp(0.1, 0.5)


@spelt(lambda: (*nibbles(), torch.randn(N, 16, device=DEVICE).to(T)))
def gathered_with_a_keyword(packed, scale, tables):
    return scaled(tables.gather(1, pairs(packed).long(), sparse_grad=True), scale)


@spelt(lambda: (*nibbles(), below(5, N, G)))
def with_whole_fp4_values_and_two_scales(packed, scale, steps):
    values = constant([2 * each for each in FP4], packed).to(torch.int8)[pairs(packed).long()]
    return scaled(values.view(N, G, -1).int() * steps[..., None], scale)


@spelt(lambda: (*nibbles(), below(16, N, G)))
def as_a_difference_of_large_integers(packed, scale, zero):
    values = pairs(packed).int().view(N, G, -1) | 0x4B000000
    return scaled(values - (zero.int()[..., None] | 0x4B000000), scale)


@spelt(lambda: (*nibbles(), bits(N, G)))
def after_many_integer_ops(packed, scale, step):
    values = pairs(packed).int().view(N, G, -1)
    for _ in range(10):
        values = (values * 3 + step[..., None]) % 13
    return scaled(values, scale)


@spelt(lambda: (bits(N, K, dtype=torch.int8),))
def over_a_number_that_fp16_cannot_hold(values):
    return values.to(T) * 256 / torch.tensor(1e5)


@spelt(exponents)
def mxfp4_by_ldexp(packed, exponent):
    values = constant(FP4, packed, torch.bfloat16)[pairs(packed).long()].view(N, -1, 32)
    return torch.ldexp(values, exponent.int()[..., None] - 127).view(N, K).to(T)


@spelt(exponents)
def mxfp4_by_arithmetic(packed, exponent):
    codes = pairs(packed).int()
    power, fraction = codes >> 1 & 3, (codes & 1) * 0.5
    size = torch.where(power == 0, fraction, (1 + fraction) * 2.0 ** (power - 1))
    scale = (exponent.int() << 23).view(torch.float32)
    return (size * (1 - 2 * (codes >> 3)) * scale.repeat_interleave(32, 1)).to(T)


@spelt(lambda: (bits(N, K // 2), (below(8, N, K // 32) + 120).view(torch.float8_e8m0fnu)))
def mxfp4_with_pytorchs_exponents(packed, exponent):
    values = constant(FP4, packed)[pairs(packed).long()].view(N, -1, 32)
    return (values * exponent.float()[..., None]).view(N, K).to(T)


@spelt(lambda: (fp8(N, K), scales(1, dtype=torch.float32)[0]))
def fp8_with_one_scale(values, scale):
    return values.to(T) * scale.to(T)


@spelt(lambda: (fp8(N, K, dtype=torch.float8_e5m2).view(torch.uint8),))
def e5m2_as_the_top_of_fp16(values):
    return (values.to(torch.int16) << 8).view(torch.half)


@spelt(lambda: (bits(N, K // 2), fp8(N, K // 16), scales(1, dtype=torch.float32)))
def nvfp4(packed, scale, overall):
    values = constant(FP4, packed)[pairs(packed).long()].view(N, -1, 16)
    return (values * (scale.float() * overall)[..., None]).view(N, K).to(T)


# These are near misses of a format, or no format at all.


@spelt(nibbles)
def with_one_other_value_in_its_table(packed, scale):
    return scaled(constant([*FP4[:13], -3.5, *FP4[14:]], packed)[pairs(packed).long()], scale)


@spelt(nibbles)
def with_one_bit_masked_out(packed, scale):
    return scaled(pairs(packed) & 13, scale)


@spelt(nibbles)
def clamped(packed, scale):
    return scaled((pairs(packed).int() - 8).clamp(min=-7), scale)


@spelt(nibbles)
def rounded_to_bf16_on_the_way(packed, scale):
    return scaled(pairs(packed), scale).bfloat16().to(T)


@spelt(nibbles, UNREAD)
def with_one_row_negated(packed, scale):
    weights = scaled(pairs(packed), scale)
    weights[7] = -weights[7]
    return weights


@spelt(nibbles, UNREAD)
def with_one_weight_set(packed, scale):
    values = pairs(packed)
    values[3, 5] = 2
    return scaled(values, scale)


@spelt(nibbles, UNREAD)
def with_one_mask_narrower(packed, scale):
    return scaled(torch.stack([packed & 7, packed >> 4], -1), scale)


@spelt(nibbles, UNREAD)
def with_two_columns_swapped(packed, scale):
    order = constant([*range(9), 10, 9, *range(11, K)], packed)
    return scaled(pairs(packed)[:, order], scale)


@spelt(nibbles, UNREAD)
def through_a_function_of_each_weight(packed, scale):
    return scaled(pairs(packed), scale).tanh()


@spelt(nibbles, UNREAD)
def with_its_diagonal_changed_in_place(packed, scale):
    weights = scaled(pairs(packed), scale)
    weights.diagonal().add_(1)
    return weights


@spelt(nibbles, UNREAD)
def restrided(packed, scale):
    return (scaled(pairs(packed), scale).T.sin() + 1).as_strided((N, K), (K, 1))


@spelt(nibbles, UNREAD)
def by_way_of_complex_numbers(packed, scale):
    return scaled((pairs(packed).float() * 1j).abs(), scale)
