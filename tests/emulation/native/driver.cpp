// Stands in for libcuda.so.1 and libnvidia-ml.so.1, so that pynvml, Ray and torch find GPUs with their own code.
//
// EMULATED_GPUS lists the machine's UUIDs in CUDA's order. A function that is missing here makes pynvml raise.
// In the folder EMULATED_FAULTS, a file with a GPU's UUID as its name holds "lost", or a count of uncorrectable errors.
#include "driver.h"

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

namespace {

using Names = std::vector<std::string>;
constexpr int kSuccess = 0, kInvalidArgument = 2, kNotFound = 6, kGpuIsLost = 15, kNoDevice = 100, kInvalidDevice = 101;

Names split(const char* list) {
  Names names;
  std::istringstream stream(list ? list : "");
  for (std::string name; std::getline(stream, name, ',');) names.push_back(name);
  return names;
}

const Names& installed() {
  static const Names uuids = split(getenv("EMULATED_GPUS"));
  return uuids;
}

// CUDA programming guide, "CUDA Environment Variables": an entry is an index or the start of a UUID, and the list ends
// at the first entry that names no device. The driver reads the variable once, when it is initialised.
const Names& visible() {
  static const Names uuids = [] {
    const char* variable = getenv("CUDA_VISIBLE_DEVICES");
    if (!variable) return installed();
    Names found;
    for (const std::string& entry : split(variable)) {
      size_t before = found.size();
      for (size_t index = 0; index < installed().size(); index++) {
        bool by_uuid = entry.starts_with("GPU-") && installed()[index].starts_with(entry);
        if (by_uuid || entry == std::to_string(index)) found.push_back(installed()[index]);
      }
      if (found.size() != before + 1) return Names(found.begin(), found.begin() + before);
    }
    return found;
  }();
  return uuids;
}

using Handle = const std::string*;

std::string fault_of(Handle handle) {
  const char* folder = getenv("EMULATED_FAULTS");
  std::string fault;
  if (folder) std::ifstream(std::string(folder) + "/" + *handle) >> fault;
  return fault;
}

int copy_text(const std::string& text, char* buffer, unsigned size) {
  snprintf(buffer, size, "%s", text.c_str());
  return kSuccess;
}

}  // namespace

extern "C" {

int cuInit(unsigned) { return visible().empty() ? kNoDevice : kSuccess; }

int cuDeviceGetCount(int* count) {
  *count = visible().size();
  return kSuccess;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return size_t(ordinal) < visible().size() ? kSuccess : kInvalidDevice;
}

int cuDeviceGetUuid(unsigned char* sixteen_bytes, int device) {
  if (size_t(device) >= visible().size()) return kInvalidDevice;
  std::string digits = visible()[device].substr(strlen("GPU-"));
  std::erase(digits, '-');
  for (int byte = 0; byte < 16; byte++) sixteen_bytes[byte] = std::stoi(digits.substr(2 * byte, 2), nullptr, 16);
  return kSuccess;
}

// NVML ignores CUDA_VISIBLE_DEVICES.

int nvmlInit() { return kSuccess; }
int nvmlInit_v2() { return kSuccess; }
int nvmlInitWithFlags(unsigned) { return kSuccess; }
int nvmlShutdown() { return kSuccess; }
const char* nvmlErrorString(int) { return "Emulated NVML error"; }
int nvmlSystemGetDriverVersion(char* buffer, unsigned size) { return copy_text("emulated", buffer, size); }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = installed().size();
  return kSuccess;
}

// NVML reference, nvmlDeviceGetHandleByIndex: its index "may not correlate" with CUDA's. Here it runs the other way.
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle* handle) {
  if (index >= installed().size()) return kInvalidArgument;
  *handle = &installed().rbegin()[index];
  return kSuccess;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, Handle* handle) {
  auto found = std::ranges::find(installed(), uuid);
  if (found == installed().end()) return kNotFound;
  *handle = &*found;
  return kSuccess;
}

int nvmlDeviceGetUUID(Handle handle, char* buffer, unsigned size) { return copy_text(*handle, buffer, size); }
int nvmlDeviceGetName(Handle, char* buffer, unsigned size) { return copy_text(kGpuModel, buffer, size); }

// Only the total is emulated. Nothing is counted as used, since no process knows what the others hold.
int nvmlDeviceGetMemoryInfo(Handle handle, uint64_t* total_free_used) {
  if (fault_of(handle) == "lost") return kGpuIsLost;
  total_free_used[0] = total_free_used[1] = kGpuMemory;
  total_free_used[2] = 0;
  return kSuccess;
}

int nvmlDeviceGetTotalEccErrors(Handle handle, int, int, unsigned long long* count) {
  *count = strtoull(fault_of(handle).c_str(), nullptr, 10);
  return fault_of(handle) == "lost" ? kGpuIsLost : kSuccess;
}
}
