"""The fallback functions of the custom ops, and finding the library that has their kernels."""
