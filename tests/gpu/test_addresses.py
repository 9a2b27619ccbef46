"""The check of addresses, which conftest.py turns on, finds planted faults."""

import contextlib

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

from tests.gpu.addresses import AddressFault  # noqa: E402

pytestmark = pytest.mark.kernels


@pytest.fixture
def raises(address_faults):
    if address_faults is None:
        pytest.skip("needs TRITON_INTERPRET=1")

    @contextlib.contextmanager
    def expect(message):
        with pytest.raises(AddressFault, match=message) as raised:
            yield
        assert address_faults.pop() is raised.value

    return expect


@triton.jit
def copy(source, out, load_at, store_at, step, count):
    index = tl.program_id(0) * step + tl.arange(0, 8)
    values = tl.load(source + load_at + index, index < count)
    tl.store(out + store_at + index, values, index < count)


def test_an_access_must_stay_in_its_tensor_though_the_storage_goes_on(raises):
    storage = torch.zeros(64)
    source, out = torch.ones(64)[8:21], storage[8:21]
    copy[(2,)](source, out, 0, 0, 8, 13)
    with raises(r"program \(1, 0, 0\): load outside every tensor, at byte 52 of source"):
        copy[(2,)](source, out, 0, 0, 8, 14)
    with raises("store outside every tensor, at byte -4 of out"):
        copy[(2,)](source, out=out, load_at=0, store_at=-1, step=8, count=13)
    with raises("load outside"):
        copy[(1,)](source[:0], out, 0, 0, 8, 1)
    assert storage.sum() == 13


def test_the_gaps_of_a_strided_tensor_are_outside_it(raises):
    rows, out = torch.ones(4, 16)[:, :8], torch.zeros(8)
    for source in (rows, rows.T, rows.expand(2, 4, 8)):
        copy[(1,)](source, out, 48, 0, 8, 8)
        with raises("load outside every tensor, at byte 96 of source"):
            copy[(1,)](source, out, 17, 0, 8, 8)


def test_two_programs_may_not_store_to_one_address(raises):
    with raises(r"\(1, 0, 0\) stores to what program \(0, 0, 0\) stores, at byte 28 of out"):
        copy[(2,)](torch.ones(16), torch.zeros(16), 0, 0, 7, 16)
    with raises(r"\(0, 0, 1\) stores to"):
        copy[(1, 1, 2)](torch.ones(16), torch.zeros(16), 0, 0, 8, 16)


@pytest.mark.parametrize(("load_at", "store_at"), [(0, 1), (1, 0)])
def test_a_program_may_load_only_its_own_stores(raises, load_at, store_at):
    values = torch.ones(17)
    copy[(2,)](values, values, 0, 0, 8, 16)
    copy[(1,)](values, values, load_at, store_at, 8, 8)
    with raises("loads what program"):
        copy[(2,)](values, values[:], load_at, store_at, 8, 16)


@triton.jit
def word_and_byte(words, word_at, byte_at):
    as_bytes = words.to(tl.pointer_type(tl.int8))
    if tl.program_id(0) == 0:
        tl.store((as_bytes + word_at).to(tl.pointer_type(tl.int32)), 1)
    else:
        tl.load(as_bytes + byte_at)


def test_accesses_are_compared_by_the_byte(raises):
    words = torch.zeros(2, dtype=torch.int32)
    word_and_byte[(2,)](words, 0, 4)
    with raises("loads what program .* at byte 3 of words"):
        word_and_byte[(2,)](words, 0, 3)
    with raises("misaligned store"):
        word_and_byte[(2,)](words, 2, 0)


@triton.jit
def count(counters, add_at, swap_at):
    tl.atomic_add(counters + add_at, 1)
    tl.atomic_cas(counters + swap_at, 0, 7)


def test_atomics_may_meet_but_not_stray(raises):
    counters = torch.zeros(4, dtype=torch.int32)[:2]
    count[(3,)](counters, 0, 1)
    assert counters.tolist() == [3, 7]
    for places in ((2, 1), (0, 2)):
        with raises("atomic outside"):
            count[(3,)](counters, *places)


@triton.jit
def exchange(flag):
    tl.atomic_store(flag, tl.atomic_load(flag) + 1)


@pytest.mark.skipif(not hasattr(tl, "atomic_load"), reason="this triton has no atomic_load")
def test_atomic_loads_and_stores_are_atomics(raises):
    exchange[(2,)](torch.zeros(1, dtype=torch.int32))
    with raises("atomic outside"):
        exchange[(2,)](torch.zeros(0, dtype=torch.int32))


@triton.jit
def copy_tiles(source, out, step):
    row = tl.program_id(0) * step
    out.store([row, 0], source.load([row, 0]))


def test_tensor_descriptors_are_watched(raises):
    def tiles(rows):
        return TensorDescriptor(torch.ones(8, 4)[:6], [rows, 4], [4, 1], [4, 4])

    copy_tiles[(2,)](tiles(6), tiles(6), 4)
    with raises("load outside every tensor, at byte 96 of source"):
        copy_tiles[(2,)](tiles(7), tiles(6), 4)
    with raises("stores to what program"):
        copy_tiles[(2,)](tiles(6), tiles(6), 3)
