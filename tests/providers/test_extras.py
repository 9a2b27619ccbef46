"""The extras resolve, alone and together. uv reads only metadata from the package index."""

import subprocess

import pytest

from tests.providers.extras import PYPROJECT

pytestmark = pytest.mark.providers

TOGETHER = ("deepgemm", "flashinfer", "marlin", "hf", "triton")


def resolved(extras, *options):
    command = ["uv", "pip", "compile", "--quiet", "--no-annotate", "--no-header", PYPROJECT]
    command += ["--python-platform=x86_64-manylinux_2_34", *options]
    command += [f"--extra={extra}" for extra in extras]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return dict(line.split("==") for line in result.stdout.splitlines())


@pytest.mark.parametrize(
    ("extra", "distribution"),
    [
        ("deepgemm", "sgl-deep-gemm"),
        ("flashinfer", "flashinfer-python"),
        ("marlin", "vllm"),
        ("deepep", "sgl-deep-ep"),
        ("nvlink", "flashinfer-python"),
    ],
)
def test_an_extra_resolves_alone(extra, distribution):
    versions = resolved([extra], "--no-build")
    assert distribution in versions
    if extra == "deepgemm":  # its library needs this torch's symbols
        assert versions["torch"].startswith("2.14.")


def test_the_documented_versions_go_together(tmp_path):
    pins = tmp_path / "pins.txt"
    pins.write_text(
        "torch==2.14.0\ntransformers==5.27.1\nsgl-deep-gemm==0.2.5\n"
        "flashinfer-python==0.7.6.post1\nvllm==0.36.0\n"
    )
    versions = resolved(TOGETHER, "--no-build", f"--constraint={pins}")
    assert {line.partition("==")[0] for line in pins.read_text().split()} <= versions.keys()


def test_trtllm_resolves_but_for_tensorrt(tmp_path):
    """TensorRT's stubs give their metadata only by fetching from NVIDIA, so they are left out."""
    override = tmp_path / "override.txt"
    override.write_text('tensorrt; sys_platform == "none"\n')
    # Without isolation no stub's build backend is there to run.
    versions = resolved(["trtllm"], "--no-build-isolation", f"--override={override}")
    assert (versions["tensorrt-llm"], versions["torch"]) == ("1.2.1", "2.9.1")
