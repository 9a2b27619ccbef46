import triton
import triton.language as tl


@triton.jit
def double(values):
    address = values + tl.program_id(0)
    tl.store(address, 2 * tl.load(address))
