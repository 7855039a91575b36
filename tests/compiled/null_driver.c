// A libcuda.so.1 with one device that runs nothing. It has the functions that Triton links to.

#include <cuda.h>
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kMostParameters = 128 };

// Mirrored in null_driver.py.
struct CUfunc_st {
  char name[128];
  int num_parameters;
  int parameter_sizes[kMostParameters];
};

long null_driver_launches;
void (*null_driver_observer)(const CUlaunchConfig*, CUfunction, void** parameters);

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
  ++null_driver_launches;
  if (null_driver_observer) null_driver_observer(config, function, parameters);
  return CUDA_SUCCESS;
}

// A launch carries no sizes. Like the real driver, take them from the cubin's list of attributes.
static void read_parameter_sizes(const char* entry, const char* end, CUfunction function) {
  enum { kHasPayload = 4, kParameterInfo = 0x17 };
  while (entry < end) {
    struct {
      uint8_t format, attribute;
      uint16_t length;
    } head;
    struct {
      uint32_t index;
      uint16_t ordinal, offset;
      uint32_t flags;
    } info;
    memcpy(&head, entry, sizeof head);
    entry += sizeof head;
    if (head.format != kHasPayload) continue;
    if (head.attribute == kParameterInfo) {
      memcpy(&info, entry, sizeof info);
      if (info.ordinal >= kMostParameters) abort();
      function->parameter_sizes[info.ordinal] = info.flags >> 18;
      ++function->num_parameters;
    }
    entry += head.length;
  }
}

// The image is not copied: Triton holds it until it has asked for the function.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = (CUmodule)image;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const char* image = (const char*)module;
  const Elf64_Ehdr* header = (const Elf64_Ehdr*)image;
  const Elf64_Shdr* sections = (const Elf64_Shdr*)(image + header->e_shoff);
  const char* titles = image + sections[header->e_shstrndx].sh_offset;
  char wanted[256];
  snprintf(wanted, sizeof wanted, ".nv.info.%s", name);
  for (const Elf64_Shdr* section = sections; section < sections + header->e_shnum; ++section) {
    if (strcmp(titles + section->sh_name, wanted) != 0) continue;
    *function = calloc(1, sizeof **function);  // never freed, so that no handle is used twice
    snprintf((*function)->name, sizeof(*function)->name, "%s", name);
    const char* attributes = image + section->sh_offset;
    read_parameter_sizes(attributes, attributes + section->sh_size, *function);
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_NOT_FOUND;
}

// An H100's values, where they decide whether Triton launches.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 227 << 10 : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

// Every pointer passes for a device's.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  *(CUdeviceptr*)value = pointer;
  return CUDA_SUCCESS;
}

#define SUCCEEDS(signature, effect) \
  CUresult signature {              \
    effect;                         \
    return CUDA_SUCCESS;            \
  }

SUCCEEDS(cuCtxGetCurrent(CUcontext* context), *context = (CUcontext)&null_driver_launches)
SUCCEEDS(cuCtxGetDevice(CUdevice* device), *device = 0)
SUCCEEDS(cuCtxGetLimit(size_t* value, CUlimit limit), *value = 0)
SUCCEEDS(cuCtxSetCurrent(CUcontext context), )
SUCCEEDS(cuCtxSetLimit(CUlimit limit, size_t value), )
SUCCEEDS(cuDeviceGet(CUdevice* device, int ordinal), *device = ordinal)
SUCCEEDS(cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device), cuCtxGetCurrent(context))
SUCCEEDS(cuDriverGetVersion(int* version), *version = CUDA_VERSION)
SUCCEEDS(cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value), )
SUCCEEDS(cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config), )
SUCCEEDS(cuGetErrorString(CUresult error, const char** text), *text = "refused by the null driver")
SUCCEEDS(cuModuleUnload(CUmodule module), )
SUCCEEDS(cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status),
         *status = CU_STREAM_CAPTURE_STATUS_NONE)
