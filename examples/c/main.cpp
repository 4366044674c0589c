// Takes an expert layer through its three passes as Transformer Engine would, and checks each
// against a plain loop. The values are small integers, so the answers are exact.
#include <cstdio>
#include <deque>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "multi_tensor_gemm.h"
#include "runtime.h"

namespace {

constexpr int64_t kTokens[] = {37, 0, 90, 1}, kIn = 64, kOut = 96;
constexpr int kExperts = std::size(kTokens);

// Random values on the device, and the same on the host. A bf16 is the upper half of an f32.
class Matrix {
 public:
  Matrix(int64_t rows, int64_t columns, groupmm_dtype dtype)
      : tensor{nullptr, rows, columns, dtype, kDevice}, initial_(rows * columns) {
    static std::minstd_rand generator;
    if (initial_.empty()) return;
    std::vector<char> bytes(initial_.size() * width());
    for (size_t i = 0; i < initial_.size(); ++i) {
      initial_[i] = static_cast<float>(generator() % 3) - 1;
      std::memcpy(&bytes[i * width()], upper_bytes(initial_[i]), width());
    }
    memory_.reset(tensor.data = allocate(bytes.size()));
    copy(tensor.data, bytes.data(), bytes.size(), true);
  }

  float initial(int64_t row, int64_t column, bool transposed = false) const {
    return initial_[transposed ? column * tensor.columns + row : row * tensor.columns + column];
  }

  // Throws unless the device now holds `expected(row, column)`.
  template <typename Expected>
  void verify(const std::string& name, Expected expected) const {
    std::vector<char> bytes(initial_.size() * width());
    if (!bytes.empty()) copy(bytes.data(), tensor.data, bytes.size(), false);
    for (size_t i = 0; i < initial_.size(); ++i) {
      float found = 0;
      std::memcpy(upper_bytes(found), &bytes[i * width()], width());
      if (found != expected(i / tensor.columns, i % tensor.columns)) {
        throw std::runtime_error(name + " is wrong at element " + std::to_string(i));
      }
    }
  }

  Tensor tensor;

 private:
  size_t width() const { return tensor.dtype == GROUPMM_F32 ? 4 : 2; }
  char* upper_bytes(float& value) const { return reinterpret_cast<char*>(&value + 1) - width(); }

  std::vector<float> initial_;
  std::unique_ptr<void, void (*)(void*)> memory_{nullptr, release};
};

// A matrix for each expert. A length of kRagged stands for that expert's tokens.
constexpr int64_t kRagged = -1;
struct Matrices {
  Matrices(int64_t rows, int64_t columns, groupmm_dtype dtype = GROUPMM_BF16) {
    for (int64_t tokens : kTokens) {
      handles.push_back(&each.emplace_back(rows == kRagged ? tokens : rows, columns, dtype).tensor);
    }
  }

  std::deque<Matrix> each;
  std::vector<TensorHandle> handles;
};

// `layout` has a letter for A and then one for B. NT is the weight gradient, which accumulates.
void run_pass(const std::string& layout, Matrices A, Matrices B, Matrices D, Matrices bias) {
  const bool transa = layout[0] == 'T', transb = layout[1] == 'T', grad = transb;
  constexpr int64_t kWorkspaceBytes = 1 << 20;
  const std::unique_ptr<void, void (*)(void*)> memory{allocate(kWorkspaceBytes), release};
  const Tensor buffer{memory.get(), 1, kWorkspaceBytes, {}, kDevice};
  TensorHandle workspace[] = {&buffer};
  Matrices absent(0, 0);

  multi_tensor_gemm(A.handles.data(), B.handles.data(), D.handles.data(), bias.handles.data(),
                    absent.handles.data(), kExperts, transa, transb, grad, workspace,
                    /*accumulate=*/grad, /*use_split_accumulator=*/false, /*math_sm_count=*/0,
                    stream());

  for (int i = 0; i < kExperts; ++i) {
    const Matrix &a = A.each[i], &b = B.each[i], &d = D.each[i], &offset = bias.each[i];
    const int64_t k_size = transb ? b.tensor.rows : b.tensor.columns;
    d.verify(layout, [&](int64_t row, int64_t column) {
      float sum = grad                 ? d.initial(row, column)
                  : offset.tensor.rows ? offset.initial(0, column)
                                       : 0;
      for (int64_t k = 0; k < k_size; ++k) {
        sum += b.initial(row, k, transb) * a.initial(k, column, transa);
      }
      return sum;
    });
    if (!grad) continue;
    offset.verify("the bias's gradient", [&](int64_t, int64_t column) {
      float sum = 0;
      for (int64_t token = 0; token < k_size; ++token) sum += b.initial(token, column);
      return sum;
    });
  }
  std::printf("%s matches the loop\n", layout.c_str());
}

}  // namespace

int main() try {
  const char* runtimes[] = {"", "the CPU", "CUDA", "HIP"};
  std::printf("groupmm %s on %s\n", groupmm_version(), runtimes[kDevice.runtime]);
  run_pass("TN", {kOut, kIn}, {kRagged, kIn}, {kRagged, kOut}, {1, kOut});
  run_pass("NN", {kOut, kIn}, {kRagged, kOut}, {kRagged, kIn}, {0, 0});
  run_pass("NT", {kRagged, kIn}, {kRagged, kOut}, {kOut, kIn, GROUPMM_F32}, {1, kOut, GROUPMM_F32});
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
