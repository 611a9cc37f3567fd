// As much of the CUDA runtime as libpace's launcher uses, over two pretend GPUs.
#pragma once

#include <cstddef>

#define __global__
#define CUDART_VERSION 12000

enum cudaError_t { cudaSuccess, cudaErrorMemoryAllocation, cudaErrorNoKernelImageForDevice };
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrPageableMemoryAccess
};
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone };
enum {
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaLaunchAttributeProgrammaticStreamSerialization,
  cudaLaunchAttributeClusterDimension
};
using cudaStream_t = struct CUstream_st*;

struct cudaFuncAttributes {
  int ptxVersion;
};
struct cudaLaunchAttribute {
  int id;
  struct {
    int programmaticStreamSerializationAllowed;
    struct {
      unsigned x, y, z;
    } clusterDim;
  } val;
};
struct cudaLaunchConfig_t {
  int blocks, threads;
  size_t shared_bytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attributes;
  int attribute_count;
};

namespace mock {

// GPU 0 is a Turing and GPU 1 a Hopper. A context is the address of its GPU.
struct Gpu {
  int architecture, shared_bytes;
  bool has_context = false;
  int launches = 0, early_launches = 0, allowed_shared_bytes = 48 << 10;
};
inline Gpu gpus[] = {{75, 64 << 10}, {90, 227 << 10}};
inline thread_local Gpu* current = nullptr;
inline cudaError_t next_launch = cudaSuccess;

// As in the real runtime, a thread without a context silently gets GPU 0's.
inline Gpu& in_use() {
  if (!current) current = gpus;
  current->has_context = true;
  return *current;
}

}  // namespace mock

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "a mock failure"; }
inline cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t) { return cudaSuccess; }

inline cudaError_t cudaGetDeviceCount(int* count) {
  *count = 2;
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int device) {
  *value = mock::gpus[device].shared_bytes;
  return cudaSuccess;
}

inline cudaError_t cudaGetDevice(int* device) {
  *device = int(&mock::in_use() - mock::gpus);
  return cudaSuccess;
}

inline cudaError_t cudaSetDevice(int device) {
  mock::current = mock::gpus + device;
  mock::in_use();
  return cudaSuccess;
}

inline cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*)()) {
  attributes->ptxVersion = mock::in_use().architecture;
  return cudaSuccess;
}

inline cudaError_t cudaFuncSetAttribute(const void*, int, int value) {
  mock::in_use().allowed_shared_bytes = value;
  return cudaSuccess;
}

inline cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  mock::in_use().launches += mock::next_launch == cudaSuccess;
  mock::in_use().early_launches += config->attribute_count;
  return mock::next_launch;
}
