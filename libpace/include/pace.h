/* libpace: piecewise polynomial approximation on NVIDIA GPUs and on the CPU.
 *
 * Memory   The caller owns every buffer. libpace allocates no device memory and keeps no pointer
 *          once a call's work has run. Structs may be reused as soon as the call returns.
 * Threads  Any function may be called from any thread at any time, also on one table.
 * Streams  CUDA work is queued on the context's stream without waiting, and can be captured in a
 *          graph. The calling thread's current device is left as it was.
 * Errors   Arguments are checked before anything is written. The one late error: partition
 *          points in device memory are checked by the kernel, and bad ones give a result of NaN.
 * Structs  Zero is the default of every optional field, so start from `= {0}`.
 */
#ifndef PACE_H
#define PACE_H

#include <stddef.h>
#include <stdint.h>

#if defined(__GNUC__)
#define PACE_API __attribute__((visibility("default")))
#else
#define PACE_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

enum {
  PACE_MAX_PIECES = 1048576,
  PACE_MAX_DEGREE = 255,
  PACE_MAX_COEFFS = 16777216, /* pieces * (degree + 1), times any columns */
  PACE_MAX_DERIVATIVE = 15,
  PACE_MAX_NDIM = 64
};

/* ---- Errors and versions ---------------------------------------------------------------- */

typedef int32_t pace_status;
enum {
  PACE_OK = 0,
  PACE_ERROR_ARGUMENT = 1,    /* a NULL pointer, a bad size or enum value, a bad table, ... */
  PACE_ERROR_UNAVAILABLE = 2, /* built without CUDA, or there is no driver or no such GPU */
  PACE_ERROR_MEMORY = 3,
  PACE_ERROR_CUDA = 4,
  PACE_ERROR_CAPTURE = 5, /* the call cannot be part of a CUDA graph */
  PACE_ERROR_INTERNAL = 6
};

/* A sentence on this thread's latest failure. Never NULL; valid until its next failure. */
PACE_API const char* pace_last_error(void);

/* "major.minor.patch". */
PACE_API const char* pace_version(void);

/* The GPU code built in, such as "sm_80 sm_90 compute_90"; "" in a build without CUDA. */
PACE_API const char* pace_cuda_architectures(void);

/* What the CPU code runs as: "avx512", "avx2", "neon" or "baseline". All give the same bits. It is
 * the best that the CPU has, up to the one that the environment variable PACE_CPU_ISA names when
 * libpace first runs on the CPU. */
PACE_API pace_status pace_cpu_instruction_set(const char** name);

/* Counts the GPUs. Without any, *count is 0 and PACE_ERROR_UNAVAILABLE says why. */
PACE_API pace_status pace_cuda_device_count(int32_t* count);

/* Writes a GPU's name, cut to `capacity` bytes with its terminator. */
PACE_API pace_status pace_cuda_device_name(int32_t device, char* name, size_t capacity);

/* ---- Arrays ----------------------------------------------------------------------------- */

typedef int32_t pace_dtype;
enum pace_dtypes { PACE_FLOAT32 = 0, PACE_FLOAT64 = 1, PACE_FLOAT16 = 2, PACE_BFLOAT16 = 3 };

/* A view of memory. Any alignment and any strides will do, zero and negative ones included. */
typedef struct pace_array {
  void* data; /* the element at index 0; may be NULL if the array is empty */
  pace_dtype dtype;
  int32_t ndim;
  const int64_t* shape;   /* may be NULL if ndim is 0 */
  const int64_t* strides; /* in bytes; NULL means row-major and contiguous */
} pace_array;

/* ---- Where a call runs ------------------------------------------------------------------ */

typedef int32_t pace_backend;
enum { PACE_CPU = 0, PACE_CUDA = 1 };

enum {
  /* Find pieces by the plain linear scan: same bits, no plan, no workspace. */
  PACE_LINEAR_SCAN = 1,
  /* Coefficient gradients get the same bits on every run, at some cost in speed on a GPU. */
  PACE_DETERMINISTIC = 2,
  /* Skip asking the driver whether the GPU can reach each pointer. */
  PACE_TRUST_POINTERS = 4,
  /* No kernel that is still queued writes the table's plan, so reading it may start early. */
  PACE_PLAN_AT_REST = 8
};

/* Every array of a call, the table's included, lives where the call runs.
 * A NULL context means the CPU. */
typedef struct pace_context {
  pace_backend backend;
  int32_t device;  /* the GPU's ordinal */
  void* stream;    /* a cudaStream_t; NULL is the legacy default stream */
  void* workspace; /* 16-byte aligned device scratch, see pace_workspace_bytes; may be NULL */
  size_t workspace_bytes;
  uint32_t flags;
} pace_context;

/* ---- Tables ----------------------------------------------------------------------------- */

/* Coefficients run from the highest power down. */
typedef int32_t pace_layout;
enum {
  PACE_AOS = 0,    /* contiguous (pieces, degree + 1) */
  PACE_SOA = 1,    /* contiguous (degree + 1, pieces) */
  PACE_STRIDED = 2 /* the table's three strides apply */
};

/* What x beyond the outer points gets. An outer point is inside, also once rounded to x's dtype. */
typedef int32_t pace_outside;
enum {
  PACE_OUTSIDE_EXTEND = 0,
  PACE_OUTSIDE_CLAMP = 1,
  PACE_OUTSIDE_NAN = 2,
  PACE_OUTSIDE_PERIODIC = 3, /* needs finite, distinct outer points */
  PACE_OUTSIDE_ZERO = 4      /* the value and every derivative are 0 */
};

/* Range reduction: the pieces p cover one short interval and serve the whole real line.
 * It needs PACE_OUTSIDE_EXTEND. Zero, negative, subnormal and infinite x get IEEE's results. */
typedef int32_t pace_reduction;
enum {
  PACE_REDUCE_NONE = 0,
  PACE_REDUCE_EXP = 1,        /* x = r + n ln 2, |r| <= ln 2 / 2:  p(r) 2^n */
  PACE_REDUCE_RECIPROCAL = 2, /* |x| = m 2^e, 1 <= m < 2:          sign(x) p(m) 2^-e */
  PACE_REDUCE_SQRT = 3,       /* x = m 4^h, 1 <= m < 4:            p(m) 2^h */
  PACE_REDUCE_RSQRT = 4       /* likewise:                         p(m) 2^-h */
};

typedef int32_t pace_arithmetic;
enum {
  /* The piece is the count of interior points <= x, compared exactly. Horner takes one fused
   * multiply-add a step, in float64 if x or the coefficients are float64 and else in float32,
   * and the result is rounded once to x's dtype. NaN gives NaN; an infinity, the piece's limit. */
  PACE_ARITHMETIC_WIDE = 0,
  /* The PACE hardware unit: ties go left with +0 above -0, and each step is rounded to the
   * coefficients' dtype, which x must share. In a reduction the result takes x's sign, and
   * |x| < eps gives eps_const. No origins, outside mode, float64 or PACE_REDUCE_EXP. */
  PACE_ARITHMETIC_PACE = 1,
  /* A fixed-point datapath of at most 16 bits. x, of any dtype, saturates at the outer points and
   * is rounded to the integer X = x 2^x_fraction, ties to even. The points lie on that grid, the
   * piece is the count of interior ones <= X, and T is X less the piece's origin. With C[k] the
   * coefficient of power k times 2^(y_fraction + guard_bits + k (shift - x_fraction)), rounded to
   * an integer, Horner's rule is S = (S T >> shift) + C[k]. Every C and S must be below 2^22 in
   * magnitude, or 2^31 with float64 coefficients. The last S is rounded to y's grid, ties up, and
   * saturates at y_least and y_most. NaN gives NaN. It needs PACE_OUTSIDE_CLAMP, or a reduction
   * other than PACE_REDUCE_EXP. */
  PACE_ARITHMETIC_FIXED = 2
};

/* The function that an operation makes of a table. With a role, pace_evaluate gives that very
 * function or its derivative. A hardware table then has its input rounded to its format. The
 * roles of the row operations take x in their arithmetic, float32 or float64. A table's range is
 * its domain if it has one, else what lies between its outer points. */
typedef int32_t pace_role;
enum {
  PACE_ROLE_NONE = 0,
  /* For x <= 0; a greater x counts as 0. It is 0 below the table's range and where the true exp
   * underflows. The outside mode plays no part. */
  PACE_ROLE_EXP = 1,
  /* A positive, finite x beyond the table's range, or its format's, is scaled into it by a power
   * of two, and the result is scaled back. */
  PACE_ROLE_RECIPROCAL = 2,
  PACE_ROLE_RSQRT = 3,
  /* The table as it is, for x of any dtype: only a hardware table's input is rounded. */
  PACE_ROLE_ACTIVATION = 4
};

/* A table may have columns: several polynomials for each piece, on the same points and origins.
 * Each gives the bits of the scalar table with its coefficients. They serve pace_evaluate and
 * pace_gradient, with no role, range reduction or hardware arithmetic. On a GPU a table with
 * columns needs a plan or the workspace. */
typedef int32_t pace_column_use;
enum {
  PACE_SCALAR = 0,
  /* Every x gives a value for each column. So out, the gate and grad_out have x's shape followed by
   * `columns`, and grad_x is summed over them. */
  PACE_VALUES = 1,
  /* Index c along x's `column_axis` uses column c. A negative axis counts from the end. */
  PACE_ALONG_AXIS = 2
};

typedef struct pace_table {
  int64_t pieces;
  int32_t degree;
  pace_layout layout;
  const void* coeffs;
  /* pieces + 1 values: non-decreasing, no NaN, only the outer two infinite. */
  const void* points;
  /* NULL, or one contiguous value a piece, which is then evaluated at x - origins[i].
   * They are float64 if the coefficients are, else float32. */
  const void* origins;
  pace_dtype coeffs_dtype;
  pace_dtype points_dtype;
  int64_t piece_stride; /* these three in bytes, for PACE_STRIDED only */
  int64_t power_stride;
  int64_t point_stride;
  pace_outside outside;
  pace_reduction reduction;
  pace_arithmetic arithmetic;
  /* n > 0 makes the table stand for its n-th derivative. It is 0 where x is clamped, and that of
   * the unrounded polynomial in a hardware arithmetic. One plan serves every n. */
  int32_t derivative;
  double eps;
  double eps_const;
  /* NULL, or this table's plan from pace_prepare, 16-byte aligned. coeffs, points and origins
   * are then not read and may be NULL; the other fields must be those it was prepared from. */
  const void* plan;
  pace_dtype plan_dtype; /* the x_dtype it was prepared for */
  pace_role role;        /* one plan serves every role */
  /* The interval that a PACE_ARITHMETIC_PACE table was fitted on; both 0 if that is not known.
   * Only roles and row operations read it. A direct call gives the unit's bits at every x. */
  double domain_low;
  double domain_high;
  /* With columns, contiguous coefficients and grad_coeffs get a last dimension of this size. */
  int64_t columns;
  int64_t column_stride;      /* in bytes, for PACE_STRIDED only */
  pace_column_use column_use; /* one plan serves both uses, and every axis */
  int32_t column_axis;
  /* For PACE_ARITHMETIC_FIXED only. The bounds of y are in units of 2^-y_fraction. */
  int16_t x_fraction;
  int16_t y_fraction;
  int16_t guard_bits;
  int16_t shift;
  int32_t y_least;
  int32_t y_most;
  uint64_t reserved[7]; /* room for later fields; must be 0 */
} pace_table;

/* Checks a table in host memory, its partition points included. */
PACE_API pace_status pace_check_table(const pace_table* table);

/* A plan is a table that has been checked, indexed and converted for one dtype of x: the
 * quickest way to call. It is plain bytes, valid at any address on the host or a GPU, for this
 * version of libpace only. Both the table and `plan` are in host memory here. */
PACE_API pace_status pace_plan_bytes(const pace_table* table, pace_dtype x_dtype, size_t* bytes);
PACE_API pace_status pace_prepare(const pace_table* table, pace_dtype x_dtype, void* plan,
                                  size_t bytes);

/* Transposes coefficients: (pieces, degree + 1) to (degree + 1, pieces), and back. */
PACE_API pace_status pace_aos2soa(const pace_array* aos, const pace_array* soa,
                                  const pace_context* context);
PACE_API pace_status pace_soa2aos(const pace_array* soa, const pace_array* aos,
                                  const pace_context* context);

/* ---- Evaluating ------------------------------------------------------------------------- */

/* out = table(x), or table(x) * gate unless `gate` is NULL. All share one shape and dtype.
 * table(x) is rounded to that dtype before the product; a derivative is not.
 * `out` may be the very same view as an input; any other overlap is refused.
 * Every back end, layout and path gives the same bits, NaN payloads and the sign of zero aside. */
PACE_API pace_status pace_evaluate(const pace_table* table, const pace_array* x,
                                   const pace_array* gate, const pace_array* out,
                                   const pace_context* context);

/* pace_evaluate on `count` contiguous elements. */
PACE_API pace_status pace_evaluate_contiguous(const pace_table* table, pace_dtype dtype,
                                              int64_t count, const void* x, void* out,
                                              const pace_context* context);

/* The gradients of sum(grad_out * out) for pace_evaluate's x and gate, in one pass. Either result
 * may be NULL, and neither may overlap an input. grad_gate is pace_evaluate with grad_out as its
 * gate, and grad_x is the next derivative * gate * grad_out, rounded to x's dtype at the end.
 * It wants the workspace of PACE_EVALUATE, and takes no gate in a row operation's role. */
PACE_API pace_status pace_evaluate_backward(const pace_table* table, const pace_array* x,
                                            const pace_array* gate, const pace_array* grad_out,
                                            const pace_array* grad_x, const pace_array* grad_gate,
                                            const pace_context* context);

/* The gradients of sum(grad_out * table(x)), in one pass. Either result may be NULL.
 * grad_x is like x. grad_coeffs is (pieces, degree + 1) of any dtype, and is overwritten; its
 * sums are within 1e-4 of the sum of their terms' magnitudes (1e-12 in float64 arithmetic).
 * On a GPU grad_coeffs needs the workspace. Partition points have no gradient. */
PACE_API pace_status pace_gradient(const pace_table* table, const pace_array* x,
                                   const pace_array* grad_out, const pace_array* grad_x,
                                   const pace_array* grad_coeffs, const pace_context* context);

typedef int32_t pace_operation;
enum {
  PACE_EVALUATE = 0,        /* also pace_gradient without grad_coeffs */
  PACE_GRADIENT_COEFFS = 1, /* pace_gradient with grad_coeffs */
  PACE_NORM_BACKWARD = 2    /* with grad_weight or grad_bias; see pace_row_workspace_bytes */
};

/* Evaluating a plan on fewer elements than this wants no workspace. */
enum { PACE_SMALL_COUNT = 16777216 };

/* The scratch that a call on `count` elements wants: bounded whatever the count, and 0 on the
 * CPU. PACE_EVALUATE also runs without it, slower, with the same bits.
 * It reads the table's and the context's fields, but no memory that they point to. */
PACE_API pace_status pace_workspace_bytes(const pace_table* table, pace_operation operation,
                                          pace_dtype x_dtype, int64_t count,
                                          const pace_context* context, size_t* bytes);

/* ---- Row operations --------------------------------------------------------------------- */

/* These run in float64 if x or a table is float64, else in float32. On a GPU each table needs a
 * plan prepared for that dtype. Each table acts in its pace_role, whatever its `role` field says.
 * `out` is like x, and may be the very same view. Sums are taken in no fixed order, so back ends
 * and layouts agree to 1e-5 (1e-13 in float64) of a row's largest result, before it is rounded. */

/* exp(x - max) * reciprocal(sum) along `axis`; a negative axis counts from the end. */
PACE_API pace_status pace_softmax(const pace_table* exp, const pace_table* reciprocal,
                                  const pace_array* x, int32_t axis, const pace_array* out,
                                  const pace_context* context);

/* (x - mean) * rsqrt(variance + eps) * weight + bias along the last axis.
 * `weight` and `bias` are NULL, or 1-d of any dtype. */
PACE_API pace_status pace_layer_norm(const pace_table* rsqrt, const pace_array* x,
                                     const pace_array* weight, const pace_array* bias, double eps,
                                     const pace_array* out, const pace_context* context);

/* x * rsqrt(mean(x^2) + eps) * weight along the last axis. */
PACE_API pace_status pace_rms_norm(const pace_table* rsqrt, const pace_array* x,
                                   const pace_array* weight, double eps, const pace_array* out,
                                   const pace_context* context);

/* The gradients of sum(grad_out * out), exactly those of the approximation: the maximum of a
 * softmax has its share, which ties divide equally. Any result may be NULL. grad_out and grad_x
 * are like x, and grad_x may be the very same view as either. grad_weight and grad_bias are 1-d of
 * any dtype, are overwritten, and have the same bits on every run; on a GPU they need the
 * workspace.
 */
PACE_API pace_status pace_softmax_backward(const pace_table* exp, const pace_table* reciprocal,
                                           const pace_array* x, const pace_array* grad_out,
                                           int32_t axis, const pace_array* grad_x,
                                           const pace_context* context);
PACE_API pace_status pace_layer_norm_backward(
    const pace_table* rsqrt, const pace_array* x, const pace_array* weight, const pace_array* bias,
    const pace_array* grad_out, double eps, const pace_array* grad_x, const pace_array* grad_weight,
    const pace_array* grad_bias, const pace_context* context);
PACE_API pace_status pace_rms_norm_backward(const pace_table* rsqrt, const pace_array* x,
                                            const pace_array* weight, const pace_array* grad_out,
                                            double eps, const pace_array* grad_x,
                                            const pace_array* grad_weight,
                                            const pace_context* context);

/* pace_workspace_bytes for any operation, on `count` elements in rows of `width`. A greater count
 * never wants less. */
PACE_API pace_status pace_row_workspace_bytes(const pace_table* table, pace_operation operation,
                                              pace_dtype x_dtype, int64_t count, int64_t width,
                                              const pace_context* context, size_t* bytes);

/* ---- For callers without the CUDA runtime; these need a PACE_CUDA context ---------------- */

/* Queues a copy to the device. `source` is pageable host memory, free to reuse on return.
 * It may synchronise, and gives PACE_ERROR_CAPTURE while the stream is being captured. */
PACE_API pace_status pace_upload(void* destination, const void* source, size_t bytes,
                                 const pace_context* context);

/* Waits for the context's stream, or for all work on its device if `whole_device` is not 0. */
PACE_API pace_status pace_synchronize(const pace_context* context, int32_t whole_device);

/* Makes the context's stream wait for the work that is now queued on another stream of its device.
 * The host does not wait. It gives PACE_ERROR_CAPTURE while either stream is being captured. */
PACE_API pace_status pace_wait_for_stream(const pace_context* context, void* stream);

/* Sets *capturing to 1 if the context's stream is being captured in a graph, else to 0. */
PACE_API pace_status pace_is_capturing(const pace_context* context, int32_t* capturing);

/* The work that still uses some device memory, so that a caller can free it without waiting for the
 * device. It starts as zeros, and stays at one address until it is finished. The caller keeps
 * calls on one pace_use from running at once. These calls, pace_upload and a stream's
 * pace_synchronize leave other threads' captures unharmed. */
typedef struct pace_use {
  void* event;    /* recorded after the latest work, or NULL */
  int32_t graphs; /* the captured uses whose graphs still exist; a thread of CUDA's lowers it */
} pace_use;

/* Notes the work now queued on the context's stream. During a capture that is a use by the graph
 * and its executables. Otherwise it records the event anew, unless `record` is 0. */
PACE_API pace_status pace_note_use(const pace_context* context, pace_use* use, int32_t record);

/* Sets *finished to 1 if no graph is left and the event's work has run, else to 0. An event that
 * has run is destroyed. The context's stream is not used. */
PACE_API pace_status pace_is_finished(const pace_context* context, pace_use* use,
                                      int32_t* finished);

/* ---- For tests and benchmarks; the kernels' names may change with any version ------------- */

/* Restricts this thread's later GPU calls. Unless `kernel` is NULL, they use the kernel of that
 * name wherever it can do the work, whatever the array's size. Unless `shared_bytes` is 0, they act
 * as on a GPU whose blocks have only so much shared memory. */
PACE_API pace_status pace_restrict_gpus(const char* kernel, int32_t shared_bytes);

/* The name of the GPU kernel that this thread chose last, or "none". */
PACE_API pace_status pace_last_kernel(const char** name);

#ifdef __cplusplus
}
#endif

#endif /* PACE_H */
