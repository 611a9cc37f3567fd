"""The fused path: Triton kernels for float16 and bfloat16 on a GPU. It imports Triton.

A table's exp does not obey exp(a + b) = exp(a) exp(b), so a running maximum would change the
result. The kernels pass over the keys twice, the first time for each row's maximum alone.

- `tables` prints the exp and the reciprocal as Triton functions.
- `tiles` has what the kernels share. They are in `forward`, `decoding` and `backward`.
- `launch` allocates their results and picks their shapes.
"""
