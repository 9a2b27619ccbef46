"""Other implementations to time beside ours. None is a dependency."""

from moe_contracts import WeightFormat

from ..candidate import Candidate, CannotRunError
from . import cuda, ggml, kt_kernel, transformers_experts, vllm_cpu
from .base import PeerInput

# "plugin" is no peer but our own in-place plug-in, timed in transformers' module.
DEFAULT_PEERS = {
    "cpu": ("plugin", "eager", "grouped_mm", "vllm", "ggml", "ggml_repacked"),
    "cuda": ("grouped_mm", "batched_mm", "vllm", "flashinfer", "sonicmoe"),
}
# "kt_kernel" runs only when named: its times are fair only with a core to spare.
PEER_NAMES = (*dict.fromkeys(DEFAULT_PEERS["cpu"] + DEFAULT_PEERS["cuda"]), "kt_kernel")


def has_format(name: str, weight_format: WeightFormat) -> bool:
    """Whether a peer has a counterpart of this weight format."""
    if weight_format.name == "unquantized":
        return name != "ggml_repacked"
    return name.startswith("ggml") and ggml.block_types(weight_format) is not None


def build_peer(name: str, weight_format: WeightFormat, source: PeerInput) -> Candidate:
    try:
        match name:
            case "ggml" | "ggml_repacked":
                return ggml.build(source, weight_format, repack=name == "ggml_repacked")
            case "vllm":
                on_cpu = source.device.type == "cpu"
                return vllm_cpu.build(source) if on_cpu else cuda.build_vllm(source)
            case "kt_kernel":
                return kt_kernel.build(source)
            case "flashinfer":
                return cuda.build_flashinfer(source)
            case "sonicmoe":
                return cuda.build_sonicmoe(source)
            case _:
                return transformers_experts.build("moe_core" if name == "plugin" else name, source)
    except ImportError as error:
        raise CannotRunError(f"it cannot be imported: {error}") from error
