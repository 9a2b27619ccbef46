"""ggml's CPU backend through ctypes. Its structures stay opaque, so their layout may change."""

import ctypes
import logging
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from itertools import takewhile
from pathlib import Path

# Values of `enum ggml_type`. GGUF files hold them, so they never change.
_BLOCK_TYPES = {
    "q4_0": 2,
    "q4_1": 3,
    "q5_0": 6,
    "q5_1": 7,
    "q8_0": 8,
    "iq4_nl": 20,
    "iq4_xs": 23,
    "q2_K": 10,
    "q3_K": 11,
    "q4_K": 12,
    "q5_K": 13,
    "q6_K": 14,
    "mxfp4": 39,
}
TYPES = {"f32": 0, "f16": 1, "i32": 26, "bf16": 30, **_BLOCK_TYPES}


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_P = c_void_p
# name: (result, *arguments)
_SIGNATURES = {
    "ggml_init": (_P, InitParams),
    "ggml_log_set": (None, _P, _P),
    "ggml_free": (None, _P),
    "ggml_graph_overhead": (c_size_t,),
    "ggml_tensor_overhead": (c_size_t,),
    "ggml_row_size": (c_size_t, c_int, c_int64),
    "ggml_quantize_chunk": (c_size_t, c_int, _P, _P, c_int64, c_int64, c_int64, _P),
    **{f"dequantize_row_{name}": (None, _P, _P, c_int64) for name in _BLOCK_TYPES},
    "ggml_new_tensor_3d": (_P, _P, c_int, c_int64, c_int64, c_int64),
    "ggml_view_2d": (_P, _P, _P, c_int64, c_int64, c_size_t, c_size_t),
    "ggml_view_3d": (_P, _P, _P, c_int64, c_int64, c_int64, c_size_t, c_size_t, c_size_t),
    "ggml_mul_mat_id": (_P, _P, _P, _P, _P),
    "ggml_add_id": (_P, _P, _P, _P, _P),
    "ggml_swiglu": (_P, _P, _P),
    "ggml_swiglu_oai": (_P, _P, _P, _P, c_float, c_float),
    "ggml_mul": (_P, _P, _P, _P),
    "ggml_add": (_P, _P, _P, _P),
    "ggml_cont": (_P, _P, _P),
    "ggml_new_graph": (_P, _P),
    "ggml_build_forward_expand": (None, _P, _P),
    "ggml_gallocr_new": (_P, _P),
    "ggml_gallocr_alloc_graph": (c_bool, _P, _P),
    "ggml_gallocr_free": (None, _P),
    "ggml_backend_cpu_init": (_P,),
    "ggml_backend_free": (None, _P),
    "ggml_backend_cpu_reg": (_P,),
    "ggml_backend_cpu_set_n_threads": (None, _P, c_int),
    "ggml_backend_cpu_buffer_type": (_P,),
    "ggml_backend_cpu_buffer_from_ptr": (_P, _P, c_size_t),
    "ggml_backend_get_device": (_P, _P),
    "ggml_backend_reg_get_proc_address": (_P, _P, c_char_p),
    "ggml_backend_supports_op": (c_bool, _P, _P),
    "ggml_backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "ggml_backend_buffer_free": (None, _P),
    "ggml_backend_tensor_alloc": (c_int, _P, _P, _P),
    "ggml_backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "ggml_backend_graph_compute": (c_int, _P, _P),
    "ggml_cpu_has_avx2": (c_int,),
}


def load(path: Path) -> ctypes.CDLL:
    """`path` is libggml-cpu, which brings libggml-base with it."""
    library = ctypes.CDLL(str(path.resolve()))
    for name, (result, *arguments) in _SIGNATURES.items():
        try:
            function = getattr(library, name)
        except AttributeError:
            raise ValueError(f"{path} is not a recent libggml-cpu: it lacks {name}") from None
        function.restype, function.argtypes = result, arguments
    library.ggml_log_set(_LOG_CALLBACK, None)
    return library


def _log(level: int, text: bytes, _: object) -> None:
    logging.getLogger(__name__).log(10 * (level % 5), "%s", text.decode(errors="replace").rstrip())


_LOG_CALLBACK = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(_log)


def repacking_buffer_types(library: ctypes.CDLL, backend: int) -> list[int]:
    """The buffers that store weights in a layout for this CPU, in llama.cpp's order of trial."""
    address = library.ggml_backend_reg_get_proc_address(
        library.ggml_backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts"
    )
    list_types = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)
    return list(takewhile(bool, list_types(library.ggml_backend_get_device(backend))))
