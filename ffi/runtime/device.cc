#include "runtime/device.h"

#include <map>

#include "base/error.h"
#include "cuda/driver.h"

namespace jcc {

Gpu Gpu::Describe(CUdevice device) {
  auto ask = [device](CUdevice_attribute attribute) {
    int value;
    JCC_CUDA(DeviceGetAttribute, &value, attribute, device);
    return value;
  };
  char name[256];
  JCC_CUDA(DeviceGetName, name, sizeof name, device);
  const int capability = 10 * ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                         ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  const Target target{std::min(capability, cuda::PretendedCapability().value_or(capability)),
                      ask(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                      ask(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)};
  return {target, name, capability};
}

std::string Gpu::Model() const {
  return Concat(name, ", sm_", compute_capability, " x ", multiprocessors);
}

Device& Device::Get(int ordinal) {
  static std::mutex mutex;
  static auto& devices = *new std::map<int, Device*>;
  const std::lock_guard lock(mutex);
  Device*& device = devices[ordinal];
  if (!device) device = new Device{Gpu::Describe(cuda::CurrentDevice()), ordinal};
  return *device;
}

}  // namespace jcc
