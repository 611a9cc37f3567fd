#include "cpu/cpu.h"
#include "table.h"

namespace pace::cpu {
namespace {

class Cpu final : public Backend {
  void inspect(const pace_table& table, const pace_context&) const override {
    require_good_points(table);
  }

  void inspect(std::initializer_list<NamedPointer>, const pace_context&) const override {}

  size_t workspace_bytes(const pace_table&, pace_operation, pace_dtype, int64_t,
                         const pace_context&) const override {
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

  void copy(const Geometry& geometry, const pace_context&) const override {
    geometry.for_each_part([](const Elements& part) {
      for (int64_t i = 0; i < part.space.count; ++i) copy_element(part, i);
    });
  }
};

}  // namespace

const Backend& backend() {
  static const Cpu instance;
  return instance;
}

}  // namespace pace::cpu
