"""The passes that follow lowering: tidying for writes in place, the kernels' functions, and opsets."""
