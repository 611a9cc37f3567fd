// What a back end does. The entry points have checked its arguments.
#pragma once

#include <initializer_list>

#include "core/gradient.h"
#include "core/plan.h"
#include "core/row_gradients.h"
#include "geometry.h"

namespace pace {

struct NamedPointer {
  const char* name;
  const void* pointer;  // may be null
};

class Backend {
 public:
  virtual size_t workspace_bytes(const pace_table& table, pace_operation operation,
                                 pace_dtype x_dtype, int64_t count,
                                 const pace_context& context) const = 0;

  virtual size_t norm_workspace_bytes(pace_dtype arithmetic, int64_t rows, int64_t width,
                                      const pace_context& context) const = 0;

  virtual void evaluate(const pace_table& table, const Geometry& geometry,
                        const pace_context& context) const = 0;

  // For a call with a gate. `out` is grad_x, and grad_gate may have been left out.
  virtual void evaluate_backward(const pace_table& table, const Geometry& geometry,
                                 const pace_context& context) const = 0;

  // `slope` is the table one derivative higher. The gate is grad_out, and out, if any, grad_x.
  virtual void differentiate(const pace_table& slope, const Geometry& geometry,
                             const CoeffArray& grad_coeffs, const pace_context& context) const = 0;

  // The geometry's elements are the starts of the rows.
  virtual void softmax(const pace_table& exp, const pace_table& reciprocal,
                       const Geometry& geometry, const Line& line,
                       const pace_context& context) const = 0;
  virtual void normalize(const pace_table& rsqrt, const Norm& norm, const Geometry& geometry,
                         const Line& line, const pace_context& context) const = 0;
  virtual void softmax_backward(const pace_table& exp, const pace_table& reciprocal,
                                const Geometry& geometry, const Line& line,
                                const pace_context& context) const = 0;
  virtual void normalize_backward(const pace_table& rsqrt, const Norm& norm,
                                  const NormGradients& results, const Geometry& geometry,
                                  const Line& line, const pace_context& context) const = 0;

  // out = x, bit for bit.
  virtual void copy(const Geometry& geometry, const pace_context& context) const = 0;

 protected:
  ~Backend() = default;
};

// What the entry points ask of the GPUs, beside computing.
class Gpus {
 public:
  virtual void require_reachable(std::initializer_list<NamedPointer> data,
                                 const pace_context& context) const = 0;
  virtual int device_count() const = 0;
  virtual std::string device_name(int device) const = 0;
  virtual void upload(void* destination, const void* source, size_t bytes,
                      const pace_context& context) const = 0;
  virtual void synchronize(const pace_context& context, bool whole_device) const = 0;
  virtual void wait_for_stream(const pace_context& context, void* stream) const = 0;
  virtual bool is_capturing(const pace_context& context) const = 0;
  virtual void note_use(const pace_context& context, pace_use& use, bool record) const = 0;
  virtual bool is_finished(const pace_context& context, pace_use& use) const = 0;
  virtual void restrict(const char* kernel, int shared_bytes) const = 0;
  virtual const char* last_kernel() const = 0;

 protected:
  ~Gpus() = default;
};

namespace cpu {
const Backend& backend();
const char* instruction_set();
void prepare(const pace_table& table, pace_dtype x_dtype, char* plan);
}  // namespace cpu

// These are defined only in a build with CUDA.
namespace cuda {
const Backend& backend();
const Gpus& gpus();
}  // namespace cuda

}  // namespace pace
