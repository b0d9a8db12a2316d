// torch counts the devices through NVML. The rest tells of this process's own faults.

#include <utility>

#include "device.hpp"

using namespace softgpu;

extern "C" {

int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = static_cast<unsigned>(installedDevices());
  return 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** device) { return *device = device, 0; }
int nvmlEventSetCreate(void** set) { return *set = new bool(false), 0; }
int nvmlDeviceRegisterEvents(void*, unsigned long long, void*) { return 0; }

int nvmlEventSetWait_v2(bool* told, unsigned long long* event, unsigned) {
  constexpr int kTimeout = 10;
  const cudaError_t error = trapped();
  if (error == cudaSuccess || std::exchange(*told, true)) {
    return kTimeout;
  }
  event[1] = 0x8;
  event[2] = error == cudaErrorECCUncorrectable ? 48 : 43;
  return 0;
}

int nvmlDeviceGetTotalEccErrors(void*, int, int, unsigned long long* count) {
  return *count = suffers(Fault::Ecc) ? 1 : 0, 0;
}

int nvmlDeviceGetCurrentClocksEventReasons(void*, unsigned long long* reasons) {
  return *reasons = suffers(Fault::Slow) ? 0x40 : 0, 0;
}
}
