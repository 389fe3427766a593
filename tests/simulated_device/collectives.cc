// Collectives through files in $SIMULATED_MAILBOX. Where NCCL would hang or corrupt memory, these fail and say why.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "counters.h"
#include "paddle/phi/backends/device_ext.h"
#include "paddle/phi/common/bfloat16.h"
#include "paddle/phi/common/float16.h"

// A group of ranks. Messages between two of them are numbered, and are read in order.
struct C_CCLComm_st {
  std::string id;
  size_t size;
  size_t rank;
  std::vector<long> sent;      // how many to each rank
  std::vector<long> received;  // and from each
};

namespace {

using Group = C_CCLComm;

constexpr size_t kIdBytes = 32;
constexpr int kPollMicroseconds = 200;
constexpr long kMostPolls = 300000;  // over a minute

size_t bytes_of(size_t count, C_DataType type) {
  switch (type) {
    case BOOL: case UINT8: case INT8: return count;
    case FLOAT16: case BFLOAT16: case INT16: case UINT16: return 2 * count;
    case INT64: case UINT64: case FLOAT64: return 8 * count;
    default: return 4 * count;
  }
}

std::string message_path(Group group, size_t from, size_t to, long number) {
  using std::to_string;
  std::string name = group->id + "." + to_string(from) + "." + to_string(to) + "." + to_string(number);
  return std::string(getenv("SIMULATED_MAILBOX")) + "/" + name;
}

void send(Group group, size_t to, const void* data, size_t bytes) {
  std::string path = message_path(group, group->rank, to, group->sent[to]++);
  std::string partial = path + "~";
  FILE* file = fopen(partial.c_str(), "wb");
  fwrite(data, 1, bytes, file);
  fclose(file);
  rename(partial.c_str(), path.c_str());
}

void send_to_all(Group group, const void* data, size_t bytes) {
  for (size_t rank = 0; rank < group->size; rank++) send(group, rank, data, bytes);
}

C_Status receive(Group group, size_t from, void* data, size_t bytes) {
  std::string path = message_path(group, from, group->rank, group->received[from]++);
  for (long polls = 0; access(path.c_str(), F_OK) != 0; polls++) {
    if (polls == kMostPolls) {
      fprintf(stderr, "simulated device: rank %zu hangs, waiting for rank %zu\n", group->rank, from);
      return C_FAILED;
    }
    usleep(kPollMicroseconds);
  }
  FILE* file = fopen(path.c_str(), "rb");
  bool fits = fread(data, 1, bytes, file) == bytes && fgetc(file) == EOF;
  fclose(file);
  unlink(path.c_str());
  if (!fits) fprintf(stderr, "simulated device: ranks %zu and %zu disagree on a message's size\n", group->rank, from);
  return fits ? C_SUCCESS : C_FAILED;
}

template <class T>
T combined(T a, T b, C_CCLReduceOp op) {
  switch (op) {
    case MAX: return std::max(a, b);
    case MIN: return std::min(a, b);
    case PRODUCT: return a * b;
    default: return a + b;
  }
}

template <class Stored, class Wide = Stored>
C_Status reduce_as(Group group, void* result, size_t count, C_CCLReduceOp op) {
  std::vector<Stored> part(count);
  std::vector<Wide> total(count);
  for (size_t rank = 0; rank < group->size; rank++) {
    if (receive(group, rank, part.data(), count * sizeof(Stored)) != C_SUCCESS) return C_FAILED;
    for (size_t i = 0; i < count; i++) total[i] = rank ? combined(total[i], Wide(part[i]), op) : Wide(part[i]);
  }
  Wide divisor = op == AVG ? group->size : 1;
  for (size_t i = 0; i < count; i++) static_cast<Stored*>(result)[i] = Stored(total[i] / divisor);
  return C_SUCCESS;
}

// Combines the next message from each rank.
C_Status reduce_messages(Group group, void* result, size_t count, C_DataType type, C_CCLReduceOp op) {
  switch (type) {
    case FLOAT32: return reduce_as<float>(group, result, count, op);
    case FLOAT64: return reduce_as<double>(group, result, count, op);
    case BFLOAT16: return reduce_as<phi::dtype::bfloat16, float>(group, result, count, op);
    case FLOAT16: return reduce_as<phi::dtype::float16, float>(group, result, count, op);
    case INT64: return reduce_as<int64_t>(group, result, count, op);
    case INT32: return reduce_as<int32_t>(group, result, count, op);
    case BOOL: case UINT8: return reduce_as<uint8_t, int>(group, result, count, op);
    default: return C_FAILED;
  }
}

C_Status all_reduce(void* data, void* result, size_t count, C_DataType type, C_CCLReduceOp op, Group group, C_Stream) {
  simulated_counters.collectives++;
  send_to_all(group, data, bytes_of(count, type));
  return reduce_messages(group, result, count, type, op);
}

C_Status reduce(void* data, void* result, size_t count, C_DataType type, C_CCLReduceOp op, size_t root, Group group,
                C_Stream) {
  simulated_counters.collectives++;
  send(group, root, data, bytes_of(count, type));
  return group->rank == root ? reduce_messages(group, result, count, type, op) : C_SUCCESS;
}

C_Status reduce_scatter(void* data, void* result, size_t count, C_DataType type, C_CCLReduceOp op, Group group,
                        C_Stream) {
  simulated_counters.collectives++;
  size_t bytes = bytes_of(count, type);
  for (size_t rank = 0; rank < group->size; rank++) send(group, rank, static_cast<char*>(data) + rank * bytes, bytes);
  return reduce_messages(group, result, count, type, op);
}

C_Status broadcast(void* data, size_t count, C_DataType type, size_t root, Group group, C_Stream) {
  simulated_counters.collectives++;
  if (group->rank == root) send_to_all(group, data, bytes_of(count, type));
  return receive(group, root, data, bytes_of(count, type));
}

C_Status all_gather(void* data, void* result, size_t count, C_DataType type, Group group, C_Stream) {
  simulated_counters.collectives++;
  size_t bytes = bytes_of(count, type);
  send_to_all(group, data, bytes);
  for (size_t rank = 0; rank < group->size; rank++) {
    if (receive(group, rank, static_cast<char*>(result) + rank * bytes, bytes) != C_SUCCESS) return C_FAILED;
  }
  return C_SUCCESS;
}

}  // namespace

void add_collectives(C_DeviceInterface& device) {
  device.xccl_get_unique_id_size = [](size_t* bytes) {
    *bytes = kIdBytes;
    return C_SUCCESS;
  };
  device.xccl_get_unique_id = [](C_CCLRootId* id) {
    static int groups = 0;
    snprintf(static_cast<char*>(id->data), kIdBytes, "%d-%d", getpid(), groups++);
    return C_SUCCESS;
  };
  device.xccl_comm_init_rank = [](size_t size, C_CCLRootId* id, size_t rank, Group* group) {
    std::vector<long> none(size);
    *group = new C_CCLComm_st{static_cast<char*>(id->data), size, rank, none, none};
    return C_SUCCESS;
  };
  device.xccl_destroy_comm = [](Group) { return C_SUCCESS; };
  device.xccl_group_start = [] { return C_SUCCESS; };
  device.xccl_group_end = [] { return C_SUCCESS; };
  device.xccl_all_reduce = all_reduce;
  device.xccl_reduce = reduce;
  device.xccl_reduce_scatter = reduce_scatter;
  device.xccl_broadcast = broadcast;
  device.xccl_all_gather = all_gather;
  device.xccl_send = [](void* data, size_t count, C_DataType type, size_t to, Group group, C_Stream) {
    send(group, to, data, bytes_of(count, type));
    return C_SUCCESS;
  };
  device.xccl_recv = [](void* data, size_t count, C_DataType type, size_t from, Group group, C_Stream) {
    return receive(group, from, data, bytes_of(count, type));
  };
}
