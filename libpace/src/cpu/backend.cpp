#include <cstdlib>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "cpu/cpu.h"
#include "failure.h"

namespace pace::cpu {
namespace {

struct Candidate {
  const InstructionSet* set;
  bool supported;
};

const InstructionSet& choose_instruction_set() {
#ifdef __x86_64__
  __builtin_cpu_init();  // we may be called from a constructor
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  const Candidate candidates[] = {
      {&isa::baseline, true}, {&isa::avx2, avx2}, {&isa::avx512, avx512}};
#else
  const Candidate candidates[] = {{&isa::baseline, true}};
#endif
  const char* limit = std::getenv("PACE_CPU_ISA");
  const InstructionSet* best = nullptr;
  std::string names;
  for (const Candidate& candidate : candidates) {
    if (candidate.supported) best = candidate.set;
    if (limit && strcmp(limit, candidate.set->name) == 0) return *best;
    names.append(" ").append(candidate.set->name);
  }
  PACE_REQUIRE(!limit || !*limit, "PACE_CPU_ISA is \"%.40s\"; expected one of:%s", limit,
               names.c_str());
  return *best;
}

class Cpu final : public Backend {
  size_t workspace_bytes(const pace_table&, pace_operation, pace_dtype, int64_t,
                         const pace_context&) const override {
    return 0;
  }

  size_t norm_workspace_bytes(pace_dtype, int64_t, int64_t, const pace_context&) const override {
    return 0;
  }

  void evaluate(const pace_table& table, const Geometry& geometry,
                const pace_context& context) const override {
    cpu::evaluate(table, geometry, context.flags & PACE_LINEAR_SCAN);
  }

  void differentiate(const pace_table& slope, const Geometry& geometry,
                     const CoeffArray& grad_coeffs, const pace_context&) const override {
    cpu::differentiate(slope, geometry, grad_coeffs);
  }

  void softmax(const pace_table& exp, const pace_table& reciprocal, const Geometry& geometry,
               const Line& line, const pace_context&) const override {
    cpu::softmax(exp, reciprocal, geometry, line);
  }

  void normalize(const pace_table& rsqrt, const Norm& norm, const Geometry& geometry,
                 const Line& line, const pace_context&) const override {
    cpu::normalize(rsqrt, norm, geometry, line);
  }

  void evaluate_backward(const pace_table& table, const Geometry& geometry,
                         const pace_context&) const override {
    cpu::evaluate_backward(table, geometry);
  }

  void softmax_backward(const pace_table& exp, const pace_table& reciprocal,
                        const Geometry& geometry, const Line& line,
                        const pace_context&) const override {
    cpu::softmax_backward(exp, reciprocal, geometry, line);
  }

  void normalize_backward(const pace_table& rsqrt, const Norm& norm, const NormGradients& results,
                          const Geometry& geometry, const Line& line,
                          const pace_context&) const override {
    cpu::normalize_backward(rsqrt, norm, results, geometry, line);
  }

  void copy(const Geometry& geometry, const pace_context&) const override {
    geometry.for_each_part([](const Elements& part) {
      for (int64_t i = 0; i < part.space.count; ++i) copy_element(part, i);
    });
  }
};

}  // namespace

const InstructionSet& chosen_set() {
  static const InstructionSet& chosen = choose_instruction_set();
  return chosen;
}

const char* instruction_set() { return chosen_set().name; }

const Backend& backend() {
  static const Cpu instance;
  return instance;
}

}  // namespace pace::cpu
