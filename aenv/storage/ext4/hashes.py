"""The checksum of ext4's metadata, and the hash by which it indexes directories."""

import struct

_MASK = 0xFFFF_FFFF
_CASTAGNOLI = 0x82F6_3B78
_DEFAULT_SEED = 0x6745_2301, 0xEFCD_AB89, 0x98BA_DCFE, 0x1032_5476
_END_OF_DIRECTORY = 0xFFFF_FFFE  # No name may have this hash.

# For each step of a round of half MD4: the word that it adds, and how far it rotates.
_FIRST_ROUND = tuple(zip(range(8), (3, 7, 11, 19) * 2, strict=True))
_SECOND_ROUND = tuple(zip((1, 3, 5, 7, 0, 2, 4, 6), (3, 5, 9, 13) * 2, strict=True))
_THIRD_ROUND = tuple(zip((3, 7, 2, 6, 1, 5, 0, 4), (3, 9, 11, 15) * 2, strict=True))


def _remainder(value: int) -> int:
    for _ in range(8):
        value = value >> 1 ^ _CASTAGNOLI * (value & 1)
    return value


_REMAINDERS = [_remainder(byte) for byte in range(256)]


def crc32c(data: bytes, value: int = _MASK) -> int:
    """Continue a CRC-32C from `value`. As in the kernel, the result is not inverted."""
    remainders = _REMAINDERS
    for byte in data:
        value = remainders[value & 255 ^ byte] ^ value >> 8
    return value


def name_hash(name: bytes, seed: tuple[int, ...], *, signed: bool) -> int:
    """Hash a name with half MD4. `signed` says how the disk's maker read bytes above 127."""
    state = seed if any(seed) else _DEFAULT_SEED
    for start in range(0, len(name), 32):
        state = _half_md4(state, _words(name[start:], signed))
    result = state[1] & ~1
    return result - 2 if result == _END_OF_DIRECTORY else result


def _words(rest: bytes, signed: bool) -> list[int]:
    """Pack up to 32 bytes into eight words, each shifted into a padding of their number."""
    words, piece = [len(rest) * 0x0101_0101] * 8, rest[:32]
    for at, byte in enumerate(struct.unpack(f"{len(piece)}b", piece) if signed else piece):
        words[at >> 2] = (words[at >> 2] << 8) + byte & _MASK
    return words


def _half_md4(state: tuple[int, ...], words: list[int]) -> tuple[int, ...]:
    a, b, c, d = state
    for word, shift in _FIRST_ROUND:
        a = a + (d ^ b & (c ^ d)) + words[word] & _MASK
        a, b, c, d = d, a << shift & _MASK | a >> 32 - shift, b, c
    for word, shift in _SECOND_ROUND:
        a = a + (b & c | (b ^ c) & d) + words[word] + 0x5A82_7999 & _MASK
        a, b, c, d = d, a << shift & _MASK | a >> 32 - shift, b, c
    for word, shift in _THIRD_ROUND:
        a = a + (b ^ c ^ d) + words[word] + 0x6ED9_EBA1 & _MASK
        a, b, c, d = d, a << shift & _MASK | a >> 32 - shift, b, c
    return tuple(before + now & _MASK for before, now in zip(state, (a, b, c, d), strict=True))
