"""The machine that a process runs on: processes, memory, the network and CUDA streams."""
