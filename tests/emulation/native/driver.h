// The part of NVIDIA's driver API that the emulation offers.
#pragma once
#include <cstddef>

constexpr size_t kGpuMemory = size_t{16} << 30;
constexpr const char* kGpuModel = "Emulated GPU";

extern "C" {
int cuInit(unsigned flags);
int cuDeviceGetCount(int* count);
int cuDeviceGet(int* device, int ordinal);
int cuDeviceGetUuid(unsigned char* sixteen_bytes, int device);
}
