// One rank of a job over NCCL: on_gpu STORE_FILE RANK SIZE GPU

#include <ATen/ops/ones.h>

#include <checked_nccl/nccl.hpp>
#include <iostream>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

int main(int count, char** arguments) {
  if (count != 5) {
    std::cerr << "usage: on_gpu STORE_FILE RANK SIZE GPU\n";
    return 2;
  }
  try {
    const int size = std::stoi(arguments[3]);
    const c10::Device gpu(c10::kCUDA, static_cast<c10::DeviceIndex>(std::stoi(arguments[4])));
    const auto store = c10::make_intrusive<c10d::FileStore>(arguments[1], size);
    const auto group =
        checked_nccl::makeCheckedNccl(store, std::stoi(arguments[2]), size, {.device = gpu});
    std::vector<at::Tensor> tensors = {at::ones({4}, at::device(gpu))};
    group->allreduce(tensors)->wait();
    std::cout << "the sum is " << tensors[0][0].item<float>() << '\n';
    group->shutdown();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  return 0;
}
