// A node of MLX's graph that Python computes when it is evaluated. It lets an emulated kernel be as lazy as a real one.

#include "mlx/primitives.h"

using namespace mlx::core;

// Is given the inputs' memory and then the outputs'. Returns what went wrong, if anything.
typedef const char* (*Compute)(void** buffers);

struct Emulated : Primitive {
  Compute compute;

  explicit Emulated(Compute compute) : Primitive(default_stream(default_device())), compute(compute) {}
  const char* name() const override { return "Emulated"; }
  void eval_gpu(const std::vector<array>&, std::vector<array>&) override {}

  void eval_cpu(const std::vector<array>& inputs, std::vector<array>& outputs) override {
    synchronize(stream());
    std::vector<void*> buffers;
    for (auto& input : inputs) buffers.push_back(const_cast<char*>(input.data<char>()));
    for (auto& output : outputs) {
      output.set_data(allocator::malloc(output.nbytes()));
      buffers.push_back(output.data<char>());
    }
    if (auto fault = compute(buffers.data())) throw std::runtime_error(fault);
  }
};

// Python's objects come from nanobind, which notes after their header where in them the C++ value lies.
static array& inside(char* object) { return *(array*)(object + *(int32_t*)(object + 2 * sizeof(void*))); }

// The last arrays become the node's outputs, and keep their shapes and types.
extern "C" void emulator_node(Compute compute, char** objects, int input_count, int count) {
  std::vector<array> inputs;
  std::vector<Shape> shapes;
  std::vector<Dtype> dtypes;
  for (int i = 0; i < input_count; i++) inputs.push_back(inside(objects[i]));
  for (int i = input_count; i < count; i++) {
    shapes.push_back(inside(objects[i]).shape());
    dtypes.push_back(inside(objects[i]).dtype());
  }
  auto outputs = array::make_arrays(shapes, dtypes, std::make_shared<Emulated>(compute), inputs);
  for (int i = input_count; i < count; i++) inside(objects[i]) = outputs[i - input_count];
}
