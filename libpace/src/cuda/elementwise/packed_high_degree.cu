// float32 tables of degree 12 to 15, which is four words a piece, on large arrays. Fetching the
// coefficients nearly fills shared memory's bandwidth here, so each bank conflict shows.
#include "cuda/elementwise/engines.cuh"
#include "cuda/elementwise/feed.cuh"
#include "cuda/kernels.cuh"

namespace pace::cuda {
namespace {

constexpr int kWords = kHighDegreeWords;

// Stages the index, then at each place i word number source(i), counting piece by piece.
template <class Source>
PACE_DEVICE void stage_rows(const Staging<float>& base, char* shared, Source source) {
  const PlanRef<float>& plan = base.plan;
  auto* words = reinterpret_cast<Word<float>*>(shared + plan.layout.words_offset);
  stage_bytes(shared, plan.bytes, plan.layout.words_offset);
  for (int i = threadIdx.x; i < base.word_bytes() / sizeof(Word<float>); i += blockDim.x) {
    start_copy(words + i, plan.stored_words() + source(i));
  }
}

// With few pieces there is room for eight copies of the words, which then have no bank conflicts.
// The bucket entries lose theirs too: each lane gets a 16-bit copy of them in its own bank.
struct LaneEntries {
  const char* own;

  PACE_DEVICE static int offset(int bucket) { return bucket * 64 - (bucket & 1) * 62; }
  PACE_DEVICE static uint32_t shortened(BucketEntry entry) {
    return entry.first() | entry.probes() << 8;
  }

  PACE_DEVICE BucketEntry operator[](int bucket) const {
    return {__byte_perm(*reinterpret_cast<const uint16_t*>(own + offset(bucket)), 0, 0x1440)};
  }
};

constexpr int kWordCopies = kMostWordCopies;

struct LaneTable : ArrangedTable<float> {
  LaneEntries lane_entries;

  template <int N>
  PACE_DEVICE void find(const float (&key)[N], int (&piece)[N]) const {
    search_buckets(map, lane_entries, thresholds, key, piece);
  }

  template <int N>
  PACE_DEVICE void fetch(const int (&piece)[N], int index, Slots<float, N>& slots) const {
    const auto* column = kept(reinterpret_cast<const Word<float>*>(words) + index * kWordCopies);
    PACE_EACH(e, N) put_word<float, N>(column[piece[e] * kWords * kWordCopies], e, slots);
  }
};

// The index, the words as [piece][word][copy], then the entries' copies.
struct LaneStaging {
  using Table = LaneTable;
  Staging<float> base;

  PACE_DEVICE void stage(char* shared) const {
    stage_rows(base, shared, [](int i) { return i / kWordCopies; });
    const auto* entries =
        reinterpret_cast<const BucketEntry*>(base.plan.bytes + sizeof(PlanHeader<float>));
    auto* copies = reinterpret_cast<Pack*>(shared + base.bytes());
    constexpr int kPacksPerPair = kWarp / 4;
#pragma unroll 4
    for (int i = threadIdx.x; i < base.plan.layout.buckets / 2 * kPacksPerPair; i += blockDim.x) {
      const BucketEntry* pair = entries + i / kPacksPerPair * 2;
      const uint32_t both = LaneEntries::shortened(pair[0]) | LaneEntries::shortened(pair[1]) << 16;
      copies[i] = {{both, both, both, both}};
    }
  }

  PACE_DEVICE Table table(const char* shared) const {
    return {base.table(shared), {kept(shared + base.bytes() + threadIdx.x % kWarp * 4)}};
  }
};

// With many pieces there is room for two copies at most. So neighbouring lanes read their pieces'
// words in different orders, and thereby from different banks, and sort them afterwards.
struct RotatedTable : ArrangedTable<float> {};

// One element's words, in registers.
struct HeldWords {
  int degree, order;
  Switches switches;
  Word<float> words[kWords];

  // Swaps the words whose indices differ in `bit`.
  PACE_DEVICE void swap_if(bool wanted, int bit) {
    PACE_EACH(w, kWords) {
      if (w & bit) continue;
      PACE_EACH(s, 4) {
        const float low = words[w].slot[s], high = words[w | bit].slot[s];
        words[w].slot[s] = wanted ? high : low;
        words[w | bit].slot[s] = wanted ? low : high;
      }
    }
  }

  PACE_DEVICE void fetch(const int (&)[1], int index, Slots<float, 1>& slots) const {
    put_word<float, 1>(words[index], 0, slots);
  }
};

// For this table, overload resolution gives the core this Horner's rule in place of its own.
template <int N>
PACE_DEVICE void horner(const RotatedTable& table, FusedStep step, const int (&piece)[N],
                        const float (&t)[N], float (&y)[N]) {
  const int turn = threadIdx.x % kWords;
  PACE_EACH(e, N) {
    HeldWords held{derivative_degree(table.degree, table.order), 0, table.switches, {}};
    const auto* row =
        reinterpret_cast<const Word<float>*>(table.words + piece[e] * table.piece_bytes);
    PACE_EACH(w, kWords) held.words[w] = row[w ^ turn];
    held.swap_if(turn & 1, 1);
    held.swap_if(turn & 2, 2);
    float value[1];
    pace::horner<kWords>(held, step, {0}, {t[e]}, value);
    y[e] = value[0];
  }
}

// The index, then the words as [piece][copy][word].
struct RotatedStaging {
  using Table = RotatedTable;
  Staging<float> base;

  PACE_DEVICE void stage(char* shared) const {
    stage_rows(base, shared,
               [&](int i) { return (i / kWords >> base.copies_log2) * kWords + i % kWords; });
  }

  PACE_DEVICE Table table(const char* shared) const {
    const PlanRef<float>& plan = base.plan;
    const auto* words = reinterpret_cast<const Word<float>*>(shared + plan.layout.words_offset);
    const int copies = 1 << base.copies_log2, copy = threadIdx.x / kWords % copies;
    return {{IndexedTable<float>(kept(shared), plan.layout, plan.order),
             kept(words + copy * kWords), copies * kWords, 1}};
  }
};

}  // namespace

void launch_high_degree(const Launcher& launcher, const Choice& choice, const PlanRef<float>& plan,
                        const Elements& part, FeedAids aids) {
  const Staging<float> base{plan, choice.copies_log2};
  if (choice.kernel == Kernel::kLaneEntries) {
    feed<TableEngine<float, float, LaneStaging, true>, false>(launcher, part, {base},
                                                              choice.shared_bytes, aids);
  } else {
    feed<TableEngine<float, float, RotatedStaging>, false>(launcher, part, {base},
                                                           choice.shared_bytes, aids);
  }
}

}  // namespace pace::cuda
