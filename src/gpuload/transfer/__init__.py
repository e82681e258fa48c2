"""From files to tensors. The only user of CUDA streams."""
