// The little of libcuda that torch and checked_nccl ask for.

#include <cuda.h>

#include <array>
#include <cstring>

#include "device.hpp"

using namespace softgpu;

namespace {

/// The address of one stands for the context of a device.
std::array<char, kMostDevices> handles;

}  // namespace

extern "C" {

CUresult cuNotModelled() { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version), CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = "softgpu", CUDA_SUCCESS; }

/// torch offers NCCL's allocator only on a device with multicast.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) { return *count = deviceCount(), CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && ordinal < deviceCount() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  cudaDeviceProp properties;
  cudaGetDeviceProperties(&properties, device);
  std::memcpy(uuid, &properties.uuid, sizeof *uuid);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = hasContext(device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  touch(device);
  *context = reinterpret_cast<CUcontext>(&handles.at(device));
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = nullptr;
  return hasContext(currentDevice()) ? cuDevicePrimaryCtxRetain(context, currentDevice())
                                     : CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  currentDevice() =
      context != nullptr ? static_cast<int>(reinterpret_cast<char*>(context) - handles.data()) : 0;
  return CUDA_SUCCESS;
}
}
