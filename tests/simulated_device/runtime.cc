// The plug-in's entry point: eight devices whose memory is the host's, and whose streams finish their work at once.
#include <cstdlib>
#include <cstring>

#include "counters.h"
#include "paddle/phi/backends/device_ext.h"

Counters simulated_counters;

void add_collectives(C_DeviceInterface& device);  // collectives.cc
void register_kernels();                          // kernels.cc

namespace {

constexpr size_t kDeviceCount = 8;
constexpr size_t kMemoryBytes = size_t{8} << 30;
constexpr size_t kAlignment = 256;

int current_device = 0;

template <class... Arguments>
C_Status do_nothing(Arguments...) {
  return C_SUCCESS;
}

template <class T>
C_Status answer(T* question, T value) {
  *question = value;
  return C_SUCCESS;
}

C_Status allocate(C_Device, void** memory, size_t bytes) {
  return posix_memalign(memory, kAlignment, bytes) ? C_FAILED : C_SUCCESS;
}

C_Status release(C_Device, void* memory, size_t) {
  free(memory);
  return C_SUCCESS;
}

C_Status copy(C_Device, void* to, const void* from, size_t bytes) {
  memmove(to, from, bytes);
  return C_SUCCESS;
}

C_Status upload(C_Device device, void* to, const void* from, size_t bytes) {
  simulated_counters.uploads++;
  simulated_counters.uploaded_bytes += bytes;
  return copy(device, to, from, bytes);
}

C_Status read_back(C_Device device, void* to, const void* from, size_t bytes) {
  simulated_counters.reads++;
  simulated_counters.read_bytes += bytes;
  return copy(device, to, from, bytes);
}

template <auto Copy>
C_Status on_stream(C_Device device, C_Stream, void* to, const void* from, size_t bytes) {
  return Copy(device, to, from, bytes);
}

void add_devices(C_DeviceInterface& device) {
  device.initialize = do_nothing;
  device.finalize = do_nothing;
  device.init_device = do_nothing;
  device.deinit_device = do_nothing;
  device.set_device = [](C_Device chosen) { return answer(&current_device, chosen->id); };
  device.get_device = [](C_Device chosen) { return answer(&chosen->id, current_device); };
  device.get_device_count = [](size_t* count) { return answer(count, kDeviceCount); };
  device.get_device_list = [](size_t* ids) {
    for (size_t id = 0; id < kDeviceCount; id++) ids[id] = id;
    return C_SUCCESS;
  };
  device.is_float16_supported = [](C_Device, bool* supported) { return answer(supported, true); };
  device.is_bfloat16_supported = device.is_float16_supported;
}

void add_streams(C_DeviceInterface& device) {
  device.create_stream = [](C_Device, C_Stream* stream) { return answer(stream, static_cast<C_Stream>(malloc(1))); };
  device.create_event = [](C_Device, C_Event* event) { return answer(event, reinterpret_cast<C_Event>(1)); };
  device.destroy_stream = do_nothing;
  device.query_stream = do_nothing;
  device.synchronize_stream = do_nothing;
  device.stream_wait_event = do_nothing;
  device.record_event = do_nothing;
  device.destroy_event = do_nothing;
  device.query_event = do_nothing;
  device.synchronize_event = do_nothing;
  device.synchronize_device = [](C_Device) {
    simulated_counters.syncs++;
    return C_SUCCESS;
  };
}

void add_memory(C_DeviceInterface& device) {
  device.device_memory_allocate = allocate;
  device.host_memory_allocate = allocate;
  device.unified_memory_allocate = allocate;
  device.device_memory_deallocate = release;
  device.host_memory_deallocate = release;
  device.unified_memory_deallocate = release;
  device.device_memory_set = [](C_Device, void* memory, unsigned char value, size_t bytes) {
    memset(memory, value, bytes);
    return C_SUCCESS;
  };
  device.memory_copy_h2d = upload;
  device.memory_copy_d2h = read_back;
  device.memory_copy_d2d = copy;
  device.async_memory_copy_h2d = on_stream<upload>;
  device.async_memory_copy_d2h = on_stream<read_back>;
  device.async_memory_copy_d2d = on_stream<copy>;
  device.memory_copy_p2p = [](C_Device target, C_Device, void* to, const void* from, size_t bytes) {
    return copy(target, to, from, bytes);
  };
  device.device_memory_stats = [](C_Device, size_t* total, size_t* unused) {
    *total = kMemoryBytes;
    return answer(unused, kMemoryBytes);
  };
  device.device_min_chunk_size = [](C_Device, size_t* bytes) { return answer(bytes, kAlignment); };
}

void add_profiler(C_DeviceInterface& device) {
  device.profiler_initialize = do_nothing;
  device.profiler_finalize = do_nothing;
  device.profiler_prepare_tracing = do_nothing;
  device.profiler_start_tracing = do_nothing;
  device.profiler_stop_tracing = do_nothing;
  device.profiler_collect_trace_data = do_nothing;
}

}  // namespace

void InitPlugin(CustomRuntimeParams* plugin) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(plugin);
  plugin->device_type = const_cast<char*>("gpu");  // so that paddle.get_device() says "gpu:0"
  plugin->sub_device_type = const_cast<char*>("simulated");
  C_DeviceInterface& device = *plugin->interface;
  memset(&device, 0, sizeof device);
  device.size = sizeof device;
  add_devices(device);
  add_streams(device);
  add_memory(device);
  add_profiler(device);
  add_collectives(device);
  register_kernels();
}
