// Registers each of Paddle's CPU kernels for the device. Half precision is widened to float32, and rounded back.
//
// Paddle calls a kernel through a plain function pointer, with the kernel's own arguments. One function, `dispatch`,
// stands for them all: it takes every register and stack word that could hold an argument on x86-64, replaces the
// tensors among them as the kernel's definition describes, and passes them on.
#include <set>
#include <string>
#include <typeindex>

#include "host_call.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"
#include "paddle/utils/optional.h"

#define HIDDEN __attribute__((visibility("hidden"), used))

// Each kernel needs an address of its own. Entry point n, 16 bytes long, notes n in `called` and jumps to `dispatch`.
extern "C" {
HIDDEN int called;
extern char entry_points[] __attribute__((visibility("hidden")));
}
constexpr size_t kEntryPointBytes = 16;
asm(R"(
  .text
  .balign 16
entry_points:
  .set number, 0
  .rept 16000
  .balign 16
  movl $number, called(%rip)
  jmp dispatch
  .set number, number + 1
  .endr
)");

using Word = uintptr_t;
constexpr int kRegisterWords = 6;
constexpr int kStackWords = 40;
struct Stack {
  Word words[kStackWords];
};

namespace {

using Inputs = std::vector<const Tensor*>;
using Outputs = std::vector<Tensor*>;
template <class T>
using Optional = paddle::optional<T>;

// These have CPU kernels in half precision that also add up in it. CUDA's add up in float32.
const std::set<std::string> kAlwaysWidened = {
    "sum", "mean", "add_n", "scale", "p_norm", "cumsum", "uniform", "gaussian", "gather_grad", "embedding_grad"};
const std::set<std::type_index> kDenseArguments = {
    typeid(Tensor), typeid(Optional<Tensor>), typeid(Inputs), typeid(Optional<Inputs>), typeid(Tensor*), typeid(Outputs)};

// AdamW's inputs, by their numbers.
enum AdamWInput { kParameter = 0, kBeta1Power = 6, kBeta2Power = 7, kMasterWeight = 8, kSkipUpdate = 9 };

// The inputs that a GPU's kernel takes from the host too, with no copy.
const std::multimap<std::string, int> kInputsFromTheHost = {
    {"adamw", kBeta1Power}, {"adamw", kBeta2Power}, {"adamw", kSkipUpdate},
    {"arange_tensor", 0},   {"arange_tensor", 1},   {"arange_tensor", 2}};

struct CpuKernel {
  std::string name;
  phi::Kernel kernel;
  bool widens;

  HostCall call_from(const phi::DeviceContext* device) const {
    bool takes_halves = name == "add";  // CUDA's adds a half-precision gradient to a float32 one
    return {device->GetPlace(), widens || takes_halves, name == "adamw"};
  }
};

std::deque<CpuKernel> cpu_kernels;

// A kernel's integer and pointer arguments: the context, the inputs, the attributes and the outputs.
class Arguments {
 public:
  Word words[kRegisterWords + kStackWords];

  void move_to_host(CpuKernel& cpu, HostCall& call) {
    auto& definition = cpu.kernel.args_def();
    Word* word = words;
    *word++ = Word(host());
    for (auto& input : definition.input_defs()) replace_input(*word++, input.type_index, call);
    for (auto& attribute : definition.attribute_defs()) {
      auto type = attribute.type_index;
      if (type == phi::AttributeType::FLOAT32 || type == phi::AttributeType::FLOAT64) continue;  // in other registers
      if (cpu.widens && type == phi::AttributeType::DATA_TYPE && is_half(DataType(int(*word)))) {
        *word = Word(DataType::FLOAT32);
      }
      word++;
    }
    first_output_ = word;
    for (auto& output : definition.output_defs()) replace_output(*word++, output.type_index, call);
    last_output_ = word - 1;
  }

  // The CPU's AdamW knows no master weight. It is given that as its parameter, and the real one becomes a copy of it.
  void update_master_weight_instead() {
    Word* inputs = words + 1;
    if (!*reinterpret_cast<Optional<Tensor>*>(inputs[kMasterWeight])) return;
    parameter_ = reinterpret_cast<Tensor*>(*first_output_);
    master_weight_ = reinterpret_cast<Tensor*>(*last_output_);
    inputs[kParameter] = Word(master_weight_);
    inputs[kMasterWeight] = Word(&optional_tensors_.emplace_back());
    *first_output_ = Word(master_weight_);
    *last_output_ = 0;
  }

  void copy_master_weight() {
    if (master_weight_) *parameter_ = *master_weight_;
  }

 private:
  void replace_input(Word& word, std::type_index type, HostCall& call) {
    auto on_host = [&](Inputs tensors) {
      for (auto& tensor : tensors) tensor = call.input(tensor);
      return tensors;
    };
    if (type == typeid(Tensor)) {
      word = Word(call.input(reinterpret_cast<Tensor*>(word)));
    } else if (type == typeid(Inputs)) {
      word = Word(&input_lists_.emplace_back(on_host(*reinterpret_cast<Inputs*>(word))));
    } else if (type == typeid(Optional<Tensor>)) {
      auto& tensor = *reinterpret_cast<Optional<Tensor>*>(word);
      if (tensor) word = Word(&optional_tensors_.emplace_back(*call.input(&*tensor)));
    } else {
      auto& tensors = *reinterpret_cast<Optional<Inputs>*>(word);
      if (tensors) word = Word(&optional_lists_.emplace_back(on_host(*tensors)));
    }
  }

  void replace_output(Word& word, std::type_index type, HostCall& call) {
    if (type == typeid(Tensor*)) {
      word = Word(call.output(reinterpret_cast<Tensor*>(word)));
      return;
    }
    Outputs& tensors = output_lists_.emplace_back(*reinterpret_cast<Outputs*>(word));
    for (auto& tensor : tensors) tensor = call.output(tensor);
    word = Word(&tensors);
  }

  Word* first_output_ = nullptr;
  Word* last_output_ = nullptr;
  Tensor* parameter_ = nullptr;
  Tensor* master_weight_ = nullptr;
  std::deque<Optional<Tensor>> optional_tensors_;
  std::deque<Inputs> input_lists_;
  std::deque<Optional<Inputs>> optional_lists_;
  std::deque<Outputs> output_lists_;
};

// Paddle's other way to call a kernel, which its older operators take.
void call_with_context(CpuKernel& cpu, phi::KernelContext* on_device) {
  HostCall call = cpu.call_from(on_device->dev_ctx_);
  phi::KernelContext context = *on_device;
  context.dev_ctx_ = host();
  for (auto& tensor : context.inputs_) {
    if (tensor && Tensor::classof(tensor)) tensor = call.input(static_cast<const Tensor*>(tensor));
  }
  for (auto& tensor : context.outputs_) {
    if (tensor && Tensor::classof(tensor)) tensor = call.output(static_cast<Tensor*>(tensor));
  }
  cpu.kernel(&context);
  call.finish();
}

// The CPU kernel that serves each type on the device.
std::map<DataType, CpuKernel> kernels_by_type(const std::string& name, const phi::KernelKeyMap& registered) {
  std::map<DataType, CpuKernel> found;
  for (auto& [key, kernel] : registered) {
    bool is_plain = key.backend() == phi::Backend::CPU && key.layout() == phi::DataLayout::ALL_LAYOUT;
    bool is_complex = key.dtype() == DataType::COMPLEX64 || key.dtype() == DataType::COMPLEX128;
    if (is_plain && !is_complex && kernel.variadic_fn_) found[key.dtype()] = {name, kernel, false};
  }
  if (!found.count(DataType::FLOAT32)) return found;
  for (DataType half : {DataType::FLOAT16, DataType::BFLOAT16}) {
    if (!found.count(half) || kAlwaysWidened.count(name)) found[half] = {name, found[DataType::FLOAT32].kernel, true};
  }
  return found;
}

// Says that these tensors are on the device. False if one is of a kind that `dispatch` cannot pass on.
template <class Definitions>
bool declare_on_device(Definitions& definitions, DataType type, bool widens) {
  for (auto& definition : definitions) {
    if (!kDenseArguments.count(definition.type_index)) return false;
    if (definition.backend == phi::Backend::CPU) definition.backend = phi::Backend::CUSTOM;
    if (widens && definition.dtype == DataType::FLOAT32) definition.dtype = type;
  }
  return true;
}

}  // namespace

extern "C" HIDDEN void dispatch(Word w0, Word w1, Word w2, Word w3, Word w4, Word w5, double f0, double f1, double f2,
                                double f3, double f4, double f5, double f6, double f7, Stack stack) {
  CpuKernel& cpu = cpu_kernels[called];
  HostCall call = cpu.call_from(reinterpret_cast<phi::DeviceContext*>(w0));
  Arguments arguments;
  Word* w = arguments.words;
  Word registers[] = {w0, w1, w2, w3, w4, w5};
  memcpy(w, registers, sizeof registers);
  memcpy(w + kRegisterWords, stack.words, sizeof stack);

  arguments.move_to_host(cpu, call);
  if (cpu.name == "adamw") arguments.update_master_weight_instead();
  memcpy(stack.words, w + kRegisterWords, sizeof stack);
  auto kernel = cpu.kernel.GetVariadicKernelFn<decltype(&dispatch)>();
  kernel(w[0], w[1], w[2], w[3], w[4], w[5], f0, f1, f2, f3, f4, f5, f6, f7, stack);
  arguments.copy_master_weight();
  call.finish();
}

void register_kernels() {
  for (auto& [name, registered] : phi::KernelFactory::Instance().kernels()) {
    for (auto& [type, found] : kernels_by_type(name, registered)) {
      phi::KernelKey key(phi::Backend::CUSTOM, phi::DataLayout::ALL_LAYOUT, type);
      phi::Kernel kernel = found.kernel;
      if (registered.count(key)) continue;
      if (!declare_on_device(kernel.args_def_.input_defs(), type, found.widens)) continue;
      if (!declare_on_device(kernel.args_def_.output_defs(), type, found.widens)) continue;
      for (auto [first, last] = kInputsFromTheHost.equal_range(name); first != last; ++first) {
        kernel.InputAt(first->second).backend = phi::Backend::ALL_BACKEND;
      }
      kernel.variadic_fn_ = entry_points + kEntryPointBytes * cpu_kernels.size();
      CpuKernel* cpu = &cpu_kernels.emplace_back(found);
      kernel.fn_ = [cpu](phi::KernelContext* context) { call_with_context(*cpu, context); };
      registered[key] = kernel;
    }
  }
}
