"""The fused GPU kernels.

A program owns `tile_m` tokens, the rows of its score tiles, and loops over the tokens that they
meet, `tile_n` columns at a time. Rows are queries, except in `backward_key`, where they are keys.
`mainloop` is that loop, and `forward`, `backward_query` and `backward_key` each give it a step.
`passes` is the host's side.
"""
