"""Kernels and packing that several units call. No unit is defined here."""
