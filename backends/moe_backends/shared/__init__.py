"""Kernels, packing and a base class that several units share. No concrete unit is here."""
