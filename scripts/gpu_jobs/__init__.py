"""The parts of scripts/gpu_run.py."""
