#include "cuda/held_row.cuh"
#include "cuda/row_scale.cuh"

#ifndef SM_SLOTS
#define SM_SLOTS 5
#define SM_THREADS 896
#endif

namespace pace::cuda {
namespace {

// 16-bit rows are held as floats once exponentiated, which takes more registers.
template <pace_dtype kDtype>
constexpr int kMostThreads = kDtype == PACE_FLOAT32 ? kResidentThreads : SM_THREADS;
template <pace_dtype kDtype>
constexpr int kSlots = kDtype == PACE_FLOAT32 ? 5 : SM_SLOTS;

// What a fitted exp is: range-reduced, one word a piece, and no crowded bucket.
// Knowing that saves a quarter of the instructions, which is what limits 16-bit rows.
struct ShallowTable : ArrangedTable<float> {
  PACE_DEVICE explicit ShallowTable(const ArrangedTable<float>& table) : ArrangedTable(table) {
    degree = Word<float>::kSlots - 1;
    switches = {Mode::kExp, switches.has_origins, false};
    map.knee = 0;
  }

  // All threads of the block call this.
  PACE_DEVICE static bool describes(const ArrangedTable<float>& table) {
    bool crowded = false;
    for (int bucket = threadIdx.x; bucket <= table.map.last_bucket; bucket += blockDim.x) {
      crowded |= table.entries[bucket].probes() > 1;
    }
    return !__syncthreads_or(crowded) && table.switches.mode == Mode::kExp &&
           table.degree < Word<float>::kSlots && table.map.knee == 0;
  }

  template <int N>
  PACE_DEVICE void find(const float (&key)[N], int (&piece)[N]) const {
    search_shallow_buckets(map, entries, thresholds, key, piece);
  }
};

template <pace_dtype kDtype>
__global__ void __launch_bounds__(kMostThreads<kDtype>)
    held_softmax_kernel(const __grid_constant__ HeldRows rows,
                        const __grid_constant__ Staging<float> staging,
                        const __grid_constant__ PlanRef<float> reciprocal_plan) {
  const StagedScale<Mode::kReciprocal> reciprocal{reciprocal_plan};
  char* const shared = shared_memory() + reciprocal.bytes();
  RowShare<kDtype, kSlots<kDtype>> share(rows, reinterpret_cast<float*>(shared + staging.bytes()));
  reciprocal.stage();
  staging.stage(shared);
  __syncthreads();
  const auto run = [&](auto table) {
    const SoftmaxExp<decltype(table), float> exp(table);
    share.for_each([&](auto& row) { softmax_row<float>(row, exp, exp.unit(), reciprocal); });
  };
  ArrangedTable<float> table = staging.table(shared);
  table.switches.hardware = false;
  if (ShallowTable::describes(table)) return run(ShallowTable(table));
  run(table);
}

}  // namespace

bool launch_held_softmax(const Launcher& launcher, const SoftmaxPlans<float>& plans,
                         const Elements& starts, const Line& line) {
  const int scale_bytes = StagedScale<Mode::kReciprocal>{plans.reciprocal}.bytes();
  const int64_t data_bytes = starts.space.count * line.width * size_of(starts.dtype);
  const auto staging = Staging<float>::of(launcher.device(), plans.exp, scale_bytes, data_bytes);
  const auto choose = [](auto known) {
    constexpr pace_dtype kDtype = decltype(known)::value;
    return held_kernel(held_softmax_kernel<kDtype>, kSlots<kDtype>, kMostThreads<kDtype>);
  };
  return launch_held(launcher, starts, line, scale_bytes + staging.bytes(), choose, staging,
                     plans.reciprocal);
}

}  // namespace pace::cuda
