"""The Triton kernels. Importing any of them imports triton.

Shapes: T tokens, P = T * top_k (token, choice) pairs, L slots. In a product, M rows of K inputs
meet N weight rows. Kernel arguments are flat, and counts that change from call to call are never
specialised on, so that a new batch size compiles nothing.
"""
