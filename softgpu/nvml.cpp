// torch counts the devices through NVML.

#include "device.hpp"

extern "C" {

int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = static_cast<unsigned>(softgpu::installedDevices());
  return 0;
}
}
