// libpace called from C, beside the kernels that one would write by hand. bench/functions.py builds
// it and gives it tables on standard input. It prints lines of tab-separated fields:
//
//   time   case  subject  seconds
//   error  subject  how far it is from GELU, over every float16 in [-8, 8]
#include <cuda_fp16.h>
#include <pace.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <random>
#include <vector>

namespace {

constexpr int kThreads = 256, kRepeats = 9;

void require(bool ok, const char* message) {
  if (ok) return;
  std::fprintf(stderr, "%s\n", message);
  std::exit(1);
}

void check_cuda(cudaError_t status) { require(status == cudaSuccess, cudaGetErrorString(status)); }

void check_pace(pace_status status) { require(status == PACE_OK, pace_last_error()); }

// Device memory lives as long as the program.
template <class T>
T* allocate(size_t count) {
  T* memory;
  check_cuda(cudaMalloc(&memory, count * sizeof(T)));
  return memory;
}

template <class T>
T* upload(const std::vector<T>& values, size_t copies = 1) {
  T* memory = allocate<T>(values.size() * copies);
  for (size_t i = 0; i < copies; ++i) {
    check_cuda(cudaMemcpy(memory + i * values.size(), i ? memory : values.data(),
                          values.size() * sizeof(T), cudaMemcpyDefault));
  }
  return memory;
}

// Read as: pieces, degree, a pace_reduction, then the coefficients, points and origins.
struct Table {
  pace_table raw{};
  std::vector<float> coeffs, points, origins;

  Table() {
    std::cin >> raw.pieces >> raw.degree >> raw.reduction;
    coeffs = read(raw.pieces * (raw.degree + 1));
    points = read(raw.pieces + 1);
    origins = read(raw.pieces);
    require(bool(std::cin), "standard input does not hold a table");
    raw.coeffs = coeffs.data();
    raw.points = points.data();
    if (std::any_of(origins.begin(), origins.end(), [](float v) { return v != 0; })) {
      raw.origins = origins.data();
    }
  }

  static std::vector<float> read(size_t count) {
    std::vector<float> values;
    for (std::string word; values.size() < count && std::cin >> word;) {
      values.push_back(std::strtof(word.c_str(), nullptr));
    }
    return values;
  }

  // A function of (x, y, count) that launches libpace.
  auto launcher(pace_dtype dtype) const {
    size_t bytes;
    check_pace(pace_plan_bytes(&raw, dtype, &bytes));
    std::vector<char> plan(bytes);
    check_pace(pace_prepare(&raw, dtype, plan.data(), bytes));
    pace_table table = raw;
    table.plan = upload(plan);
    table.plan_dtype = dtype;
    return [table, dtype](const void* x, void* y, size_t count) {
      const pace_context gpu{PACE_CUDA};
      check_pace(pace_evaluate_contiguous(&table, dtype, count, x, y, &gpu));
    };
  }
};

struct Gelu {
  __device__ float operator()(float x) const { return 0.5f * x * (1 + erff(x * 0.70710678f)); }
  // There is no half2 erf, so this is the tanh form.
  __device__ half2 operator()(half2 x) const {
    const half2 inner =
        x * __hfma2(x * x, __float2half2_rn(0.03567741f), __float2half2_rn(0.7978846f));
    const half2 half_x = x * __float2half2_rn(0.5f);
    return __hfma2(half_x, h2tanh_approx(inner), half_x);
  }
};

struct Tanh {
  __device__ float operator()(float x) const { return tanhf(x); }
  __device__ half2 operator()(half2 x) const { return h2tanh_approx(x); }
};

struct Exp {
  __device__ float operator()(float x) const { return expf(x); }
  __device__ half2 operator()(half2 x) const { return h2exp(x); }
};

template <class Function>
struct ThroughFloat {
  __device__ half2 operator()(half2 x) const {
    return __floats2half2_rn(Function{}(__low2float(x)), Function{}(__high2float(x)));
  }
};

// 16 even cubics on [-8, 8]. The two precisions share a lookup, so only their arithmetic differs.
constexpr int kPieces = 16;

template <class T>
struct alignas(4 * sizeof(T)) Cubic {
  T c[4];
};

__device__ int piece_of(half x) { return min(max(__half2int_rd(x) + kPieces / 2, 0), kPieces - 1); }

// The coefficients are in powers of x minus the piece's middle.
__device__ float middle_of(int piece) { return piece - (kPieces - 1) / 2.0f; }

struct FloatHorner {
  const Cubic<float>* cubics;

  __device__ float one(half x) const {
    const int piece = piece_of(x);
    const Cubic<float> p = cubics[piece];
    const float t = __half2float(x) - middle_of(piece);
    return fmaf(fmaf(fmaf(p.c[0], t, p.c[1]), t, p.c[2]), t, p.c[3]);
  }
  __device__ half2 operator()(half2 x) const { return __floats2half2_rn(one(x.x), one(x.y)); }
};

struct Half2Horner {
  const Cubic<half>* cubics;

  __device__ half2 operator()(half2 x) const {
    const int low = piece_of(x.x), high = piece_of(x.y);
    const Cubic<half> p = cubics[low], q = cubics[high];
    const half2 t = x - __floats2half2_rn(middle_of(low), middle_of(high));
    half2 y = half2(p.c[0], q.c[0]);
    for (int k = 1; k < 4; ++k) y = __hfma2(y, t, half2(p.c[k], q.c[k]));
    return y;
  }
};

template <class T>
const Cubic<T>* centred_cubics(const Table& table) {
  require(table.raw.pieces == kPieces && table.raw.degree == 3, "expected 16 cubics");
  std::vector<Cubic<T>> cubics(kPieces);
  for (int i = 0; i < kPieces; ++i) {
    const double shift = i - (kPieces - 1) / 2.0 - table.origins[i];
    std::vector<double> c(table.coeffs.begin() + 4 * i, table.coeffs.begin() + 4 * i + 4);
    for (int end = 4; end > 1; --end) {
      for (int k = 1; k < end; ++k) c[k] += c[k - 1] * shift;
    }
    for (int k = 0; k < 4; ++k) cubics[i].c[k] = T(float(c[k]));
  }
  return upload(cubics);
}

template <class T>
struct alignas(16) Pack {
  T lane[4];
};

template <class T, class Function>
__global__ void transform(const Pack<T>* x, Pack<T>* y, Function function) {
  const size_t first = size_t(blockIdx.x) * 2 * kThreads + threadIdx.x;
  Pack<T> packs[2] = {x[first], x[first + kThreads]};
  for (int i = 0; i < 2; ++i) {
    for (T& lane : packs[i].lane) lane = function(lane);
    y[first + i * kThreads] = packs[i];
  }
}

// Like Table::launcher. Lane is float or half2, and the counts here fill whole blocks.
template <class Lane, class Function>
auto launcher(Function function) {
  return [function](const auto* x, auto* y, size_t count) {
    const size_t blocks = count * sizeof(*x) / sizeof(Pack<Lane>) / (2 * kThreads);
    transform<<<blocks, kThreads>>>((const Pack<Lane>*)x, (Pack<Lane>*)y, function);
    check_cuda(cudaGetLastError());
  };
}

template <class T>
struct Arrays {
  size_t count;
  T *x, *y;
  const char* dtype;

  Arrays(size_t count, const char* dtype) : count(count), dtype(dtype) {
    std::mt19937 generator;
    std::normal_distribution<float> normal(0, 2);
    std::vector<T> values(1 << 20);
    for (T& value : values) value = T(normal(generator));
    x = upload(values, count / values.size());
    y = allocate<T>(count);
  }

  template <class Launch>
  void time(const char* function, const char* subject, Launch launch) const {
    cudaEvent_t events[kRepeats + 1];
    for (cudaEvent_t& event : events) check_cuda(cudaEventCreate(&event));
    for (cudaEvent_t event : events) {
      launch(x, y, count);
      check_cuda(cudaEventRecord(event));
    }
    check_cuda(cudaDeviceSynchronize());
    float milliseconds[kRepeats];
    for (int i = 0; i < kRepeats; ++i) {
      check_cuda(cudaEventElapsedTime(&milliseconds[i], events[i], events[i + 1]));
    }
    std::sort(milliseconds, milliseconds + kRepeats);
    std::printf("time\t%s %s\t%s\t%g\n", dtype, function, subject,
                milliseconds[kRepeats / 2] / 1e3);
  }

  void time_copy(const char* function) const {
    time(function, "copy", [](const T* x, T* y, size_t count) {
      check_cuda(cudaMemcpyAsync(y, x, count * sizeof(T), cudaMemcpyDeviceToDevice));
    });
  }
};

template <class Launch>
void print_gelu_error(const char* subject, Launch launch) {
  std::vector<half> x(1 << 16), y(x.size());
  for (size_t bits = 0; bits < x.size(); ++bits) x[bits] = __half_raw{(unsigned short)bits};
  half* memory = upload(x);
  launch(memory, memory, x.size());
  check_cuda(cudaMemcpy(y.data(), memory, y.size() * sizeof(half), cudaMemcpyDeviceToHost));
  double largest = 0, beyond_rounding = 0;
  for (size_t i = 0; i < x.size(); ++i) {
    const double at = float(x[i]), exact = at * std::erfc(-at / std::sqrt(2.0)) / 2;
    if (!(std::abs(at) <= 8)) continue;
    const double error = std::abs(float(y[i]) - exact);
    largest = std::max(largest, error);
    beyond_rounding =
        std::max(beyond_rounding, error - std::abs(float(__double2half(exact)) - exact));
  }
  std::printf("error\t%s\t%.2e, of which up to %.2e is more than rounding costs\n", subject,
              largest, beyond_rounding);
}

template <class Function>
void compare(const char* name, const Arrays<float>& singles, const Arrays<half>& halves) {
  const Table table;
  singles.time_copy(name);
  singles.time(name, "libpace", table.launcher(PACE_FLOAT32));
  singles.time(name, "float", launcher<float>(Function{}));
  halves.time_copy(name);
  halves.time(name, "libpace", table.launcher(PACE_FLOAT16));
  halves.time(name, "float", launcher<half2>(ThroughFloat<Function>{}));
  halves.time(name, "half2", launcher<half2>(Function{}));
}

}  // namespace

int main() {
  const Arrays<float> singles(size_t(1) << 28, "float32");
  const Arrays<half> halves(size_t(1) << 28, "float16");
  compare<Gelu>("gelu", singles, halves);
  compare<Tanh>("tanh", singles, halves);
  compare<Exp>("exp", singles, halves);

  const Table even;
  const auto report = [&](const char* subject, auto launch) {
    halves.time("Horner", subject, launch);
    print_gelu_error(subject, launch);
  };
  halves.time_copy("Horner");
  report("libpace", even.launcher(PACE_FLOAT16));
  report("float", launcher<half2>(FloatHorner{centred_cubics<float>(even)}));
  report("half2", launcher<half2>(Half2Horner{centred_cubics<half>(even)}));
  print_gelu_error("half2 tanh form", launcher<half2>(Gelu{}));
}
