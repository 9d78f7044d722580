"""Finding the RAM of a guest that has booted, with this process in place of its VMM."""

import ctypes
import mmap
import os

import pytest

from aenv.config import KIB, MIB
from aenv.errors import VmmError
from aenv.vm.drivers.guest_ram import PAGE, GuestRam

ARENA, SIZES = 64 * MIB, [700 * MIB, 13 * MIB]


@pytest.fixture
def map_ram():
    """Makes one mapping, of RAM that ends where an arena may begin, and of `more` above it."""
    reserved = mmap.mmap(-1, sum(SIZES) + 4 * ARENA, mmap.MAP_PRIVATE)
    low = ctypes.addressof(ctypes.c_char.from_buffer(reserved))
    protect = ctypes.CDLL(None).mprotect
    protect.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int

    def map_ram(more):
        address = (low + sum(SIZES) + 2 * ARENA) // ARENA * ARENA - sum(SIZES)
        assert protect(low, len(reserved), 0) == 0
        assert protect(address, sum(SIZES) + more, mmap.PROT_READ | mmap.PROT_WRITE) == 0
        return address

    with reserved:
        yield map_ram


@pytest.mark.parametrize("arena", [0, 132 * KIB])
def test_ram_is_found_alone_or_joined_to_an_arena(map_ram, arena):
    address = map_ram(arena)
    first, second = GuestRam(os.getpid(), None, SIZES).regions[:2]
    assert (first.address, second.address) == (address, address + SIZES[0])
    assert second.end == sum(SIZES) // PAGE


def test_a_larger_mapping_is_not_taken_for_it(map_ram):
    map_ram(ARENA)
    with pytest.raises(VmmError, match="cannot find"):
        GuestRam(os.getpid(), None, SIZES).states()
