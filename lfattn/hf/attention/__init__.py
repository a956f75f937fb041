"""`attn_implementation="lfattn"`: a mask function, an attention function and the value between."""
