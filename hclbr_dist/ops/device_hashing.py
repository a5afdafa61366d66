"""The hashes behind every random choice, on a device. torch has no unsigned 64-bit arithmetic, so they are signed."""

from torch import Tensor

from hclbr_common.hashing import MIXER, salt_offset


def _signed(bits: int) -> int:
    return (bits + 2**63) % 2**64 - 2**63


def high_bits(bits: Tensor, count: int) -> Tensor:
    return bits >> 64 - count & (1 << count) - 1


def mixed(bits: Tensor) -> Tensor:
    for shift, factor in MIXER:
        bits = (bits ^ high_bits(bits, 64 - shift)) * _signed(factor)
    return bits ^ high_bits(bits, 64 - 31)


def scrambled(values: Tensor, salt: int) -> Tensor:
    """The same bits as `scramble`."""
    return mixed(values.long() + _signed(salt_offset(salt)))
