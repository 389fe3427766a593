// Shows the device's tensors to a CPU kernel as host tensors, and gives its results back to the device.
#pragma once
#include <cstring>
#include <deque>
#include <map>
#include <vector>

#include "counters.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/core/dense_tensor.h"

using Tensor = phi::DenseTensor;
using Memory = std::shared_ptr<phi::Allocation>;
using phi::DataType;

inline phi::DeviceContext* host() { return phi::DeviceContextPool::Instance().Get(phi::CPUPlace()); }

inline bool is_half(DataType type) { return type == DataType::FLOAT16 || type == DataType::BFLOAT16; }

// The same bytes, said to be in another place.
struct Alias : phi::Allocation {
  Memory original;
  Alias(Memory memory, phi::Place place) : Allocation(memory->ptr(), memory->size(), place), original(memory) {}
};

inline Memory seen_from(const Memory& memory, phi::Place place) {
  if (!memory || memory->place() == place) return memory;
  auto* alias = dynamic_cast<Alias*>(memory.get());
  if (alias && alias->original->place() == place) return alias->original;
  return std::make_shared<Alias>(memory, place);
}

template <class T>
T* values_of(const Tensor& tensor) {
  return reinterpret_cast<T*>(static_cast<char*>(tensor.holder_->ptr()) + tensor.meta_.offset);
}

inline bool holds_halves(const Tensor& tensor, int64_t count) {
  return tensor.holder_ && count >= 0 && tensor.holder_->size() >= tensor.meta_.offset + 2 * count;
}

// To the nearest, and to the even one in a tie, as CUDA rounds. Paddle's CPU type would cut the digits off.
inline uint16_t round_to_bfloat16(float value) {
  if (value != value) return 0x7fc0;
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline void widen(const Tensor& half, Tensor* wide) {
  void* values = host()->Alloc(wide, DataType::FLOAT32);
  int64_t count = half.numel();
  if (half.dtype() == DataType::FLOAT16) {
    for (int64_t i = 0; i < count; i++) static_cast<float*>(values)[i] = float(values_of<phi::dtype::float16>(half)[i]);
  } else {
    for (int64_t i = 0; i < count; i++) static_cast<uint32_t*>(values)[i] = uint32_t(values_of<uint16_t>(half)[i]) << 16;
  }
}

inline void narrow(const Tensor& wide, Tensor* half, phi::Place place) {
  int64_t count = wide.numel();
  if (!holds_halves(*half, count)) {
    Tensor fresh;
    fresh.Resize(wide.dims());
    host()->Alloc(&fresh, half->dtype());
    half->holder_ = seen_from(fresh.holder_, place);
    half->meta_.offset = 0;
  }
  half->meta_.dims = wide.dims();
  half->meta_.strides = wide.strides();
  const float* values = values_of<float>(wide);
  if (half->dtype() == DataType::FLOAT16) {
    for (int64_t i = 0; i < count; i++) values_of<phi::dtype::float16>(*half)[i] = phi::dtype::float16(values[i]);
  } else {
    for (int64_t i = 0; i < count; i++) values_of<uint16_t>(*half)[i] = round_to_bfloat16(values[i]);
  }
}

// One call of a kernel. If it `widens`, the kernel sees float32 copies of half-precision tensors.
class HostCall {
 public:
  HostCall(phi::Place device, bool widens, bool outputs_stay)
      : device_(device), widens_(widens), outputs_stay_(outputs_stay) {}

  Tensor* input(const Tensor* tensor) {
    if (!tensor) return nullptr;
    Tensor*& twin = twins_[tensor];
    if (twin) return twin;
    twin = &owned_.emplace_back();
    twin->meta_ = tensor->meta_;
    if (widens_ && is_half(tensor->dtype())) {
      twin->meta_.dtype = DataType::FLOAT32;
      twin->meta_.offset = 0;
      if (tensor->initialized() && holds_halves(*tensor, tensor->numel())) widen(*tensor, twin);
    } else {
      twin->holder_ = alias(tensor->holder_, phi::CPUPlace());
    }
    return twin;
  }

  Tensor* output(Tensor* tensor) {
    if (tensor) outputs_.push_back(tensor);
    return input(tensor);
  }

  void finish() {
    simulated_counters.kernels++;
    for (Tensor* tensor : outputs_) {
      const Tensor& twin = *twins_[tensor];
      if (!twin.holder_) continue;
      phi::Place place = outputs_stay_ && tensor->holder_ ? tensor->holder_->place() : device_;
      if (widens_ && is_half(tensor->dtype()) && twin.dtype() == DataType::FLOAT32) {
        narrow(twin, tensor, place);
      } else {
        tensor->meta_ = twin.meta_;
        tensor->holder_ = alias(twin.holder_, place);
      }
    }
  }

 private:
  // One alias for each block of memory, since a kernel may ask whether two tensors share theirs.
  Memory alias(const Memory& memory, phi::Place place) {
    Memory& known = aliases_[memory.get()];
    if (!known) known = seen_from(memory, place);
    return known;
  }

  phi::Place device_;
  bool widens_;
  bool outputs_stay_;  // where they are, which may be on the host
  std::deque<Tensor> owned_;
  std::vector<Tensor*> outputs_;
  std::map<const Tensor*, Tensor*> twins_;
  std::map<phi::Allocation*, Memory> aliases_;
};
