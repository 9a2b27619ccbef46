"""The execution units, one to a folder. `moe_core` finds them by importing each folder."""
