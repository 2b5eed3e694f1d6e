import ctypes
import itertools
import random
from pathlib import Path

import pytest
from aio.disks import compile_library


@pytest.fixture(scope="module", params=["sw_checksum", "sw_checksum_portable"])
def checksum(request, tmp_path_factory):
    source = Path(__file__).parents[2] / "native/aio/checksum.c"
    library = ctypes.CDLL(str(compile_library(source, tmp_path_factory.mktemp("c"))))
    function = library[request.param]
    function.argtypes, function.restype = (ctypes.c_char_p, ctypes.c_size_t), ctypes.c_uint32
    return lambda data: function(bytes(data), len(data))


def flipped(data, *bits):
    data = bytearray(data)
    for bit in bits:
        data[bit // 8] ^= 1 << bit % 8
    return data


@pytest.mark.parametrize("size", [1, 31, 32, 77, 1024])
@pytest.mark.parametrize("make", [bytes, random.Random(0).randbytes], ids=["zeros", "random"])
def test_every_flipped_bit_is_caught(checksum, size, make):
    data = make(size)
    assert checksum(data) not in {checksum(flipped(data, bit)) for bit in range(8 * size)}


def test_every_pair_of_flipped_bits_is_caught(checksum):
    data = random.Random(0).randbytes(72)
    pairs = itertools.combinations(range(0, 8 * len(data), 3), 2)
    assert checksum(data) not in {checksum(flipped(data, *pair)) for pair in pairs}


def test_the_same_bit_flipped_in_two_words_is_caught(checksum):
    data = random.Random(0).randbytes(136)
    for (one, other), bit in itertools.product(itertools.combinations(range(17), 2), range(64)):
        assert checksum(flipped(data, 64 * one + bit, 64 * other + bit)) != checksum(data)


@pytest.mark.parametrize("width", [4, 8, 32])
def test_every_swap_of_two_words_is_caught(checksum, width):
    generator = random.Random(0)
    words = [generator.randbytes(width) for _ in range(67)]
    original = checksum(b"".join(words))
    for one, other in itertools.combinations(range(len(words)), 2):
        swapped = words[:]
        swapped[one], swapped[other] = words[other], words[one]
        assert checksum(b"".join(swapped)) != original, (one, other)


def test_runs_of_zeros_differ_by_length_and_never_look_unwritten(checksum):
    sums = {checksum(bytes(size)) for size in range(300)}
    assert len(sums) == 300
    assert 0 not in sums
