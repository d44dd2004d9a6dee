"""An emulated CUDA and NCCL for a CPU build of torch. README.md says what it covers."""
