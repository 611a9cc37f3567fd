/* XLA's way into libpace, on the CPU and on GPUs. pypace/_operators/jax/ffi.py writes the calls.
 *
 * A call's attributes:
 *   version  of the libpace that made the call, and with it the plans
 *   roles    the role of each operand, and then of each result
 *   tables   the bytes of one pace_table, or two for softmax, without their pointers
 *   backend, flags    for the pace_context
 *   batch    how many leading dimensions are looped over; plans and the workspace have none
 *   axis, eps         for the row operations
 */
#include <string.h>

#include "pace.h"
#include "xla_abi.h"

enum { X, GATE, PLAN, SECOND_PLAN, COEFFS, POINTS, WEIGHT, BIAS, OUT, SUMS, WORKSPACE, ROLE_COUNT };

/* One member of a batch. */
typedef struct {
  const pace_array* arrays[ROLE_COUNT]; /* NULL where the call has none */
  pace_table tables[2];
  pace_context context;
  int32_t axis;
  double eps;
} call;

/* ---- Reading XLA's call frame ----------------------------------------------------------- */

static int reads(const xla_text* text, const char* expected) {
  return text && text->len == strlen(expected) && !memcmp(text->ptr, expected, text->len);
}

static const void* attribute(const xla_call_frame* frame, const char* name) {
  for (int64_t i = 0; i < frame->attrs.size; ++i) {
    if (reads(frame->attrs.names[i], name)) return frame->attrs.attrs[i];
  }
  return NULL;
}

static int64_t integer_attribute(const xla_call_frame* frame, const char* name) {
  const xla_scalar* scalar = attribute(frame, name);
  return scalar ? *(const int64_t*)scalar->value : 0;
}

static double real_attribute(const xla_call_frame* frame, const char* name) {
  const xla_scalar* scalar = attribute(frame, name);
  return scalar ? *(const double*)scalar->value : 0;
}

/* Sorts the buffers by role and copies the tables. Gives 0 unless this version made the call. */
static int read_call(const xla_call_frame* frame, const xla_buffer** buffers, call* into) {
  if (!reads(attribute(frame, "version"), pace_version())) return 0;
  const xla_array* roles = attribute(frame, "roles");
  const xla_array* tables = attribute(frame, "tables");
  const int64_t operands = frame->args.size, count = operands + frame->rets.size;
  if (!roles || !tables || roles->size != (size_t)count) return 0;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t role = ((const int64_t*)roles->data)[i];
    if (role < 0 || role >= ROLE_COUNT) return 0;
    buffers[role] = i < operands ? frame->args.buffers[i] : frame->rets.buffers[i - operands];
  }
  const size_t bytes = (buffers[SECOND_PLAN] ? 2 : 1) * sizeof(pace_table);
  if (!buffers[X] || tables->size * sizeof(int64_t) != bytes) return 0;
  memcpy(into->tables, tables->data, bytes);
  into->context.backend = (pace_backend)integer_attribute(frame, "backend");
  into->context.flags = (uint32_t)integer_attribute(frame, "flags");
  into->axis = (int32_t)integer_attribute(frame, "axis");
  into->eps = real_attribute(frame, "eps");
  return 1;
}

static xla_error* read_stream_and_device(const xla_call_frame* frame, pace_context* context) {
  xla_stream_request stream = {sizeof stream, NULL, frame->ctx, NULL};
  xla_ordinal_request ordinal = {sizeof ordinal, NULL, frame->ctx, 0};
  xla_error* error = frame->api->get_stream(&stream);
  if (!error) error = frame->api->get_device_ordinal(&ordinal);
  context->stream = stream.stream;
  context->device = ordinal.device_ordinal;
  return error;
}

static int64_t product(const int64_t* dims, int64_t count) {
  int64_t total = 1;
  for (int64_t i = 0; i < count; ++i) total *= dims[i];
  return total;
}

/* Of what follows the first `batch` dimensions. Whatever is not a float is plain bytes. */
static size_t member_bytes(const xla_buffer* buffer, int64_t batch) {
  const int type = buffer->dtype;
  const size_t size = type == XLA_F64                         ? 8
                      : type == XLA_F32                       ? 4
                      : (type == XLA_F16 || type == XLA_BF16) ? 2
                                                              : 1;
  return size * (size_t)product(buffer->dims + batch, buffer->rank - batch);
}

static pace_array member(const xla_buffer* buffer, int64_t batch, int64_t index) {
  const int type = buffer->dtype;
  const pace_dtype dtype = type == XLA_F64    ? PACE_FLOAT64
                           : type == XLA_F16  ? PACE_FLOAT16
                           : type == XLA_BF16 ? PACE_BFLOAT16
                                              : PACE_FLOAT32;
  const pace_array array = {(char*)buffer->data + index * member_bytes(buffer, batch), dtype,
                            (int32_t)(buffer->rank - batch), buffer->dims + batch, NULL};
  return array;
}

/* ---- Answering it ----------------------------------------------------------------------- */

static xla_error* failure(const xla_call_frame* frame, pace_status status, const char* message) {
  const int code = status == PACE_ERROR_ARGUMENT ? XLA_INVALID_ARGUMENT
                   : status == PACE_ERROR_MEMORY ? XLA_RESOURCE_EXHAUSTED
                                                 : XLA_INTERNAL;
  xla_error_request request = {sizeof request, NULL, message, code};
  return frame->api->create_error(&request);
}

static void describe_handler(xla_metadata* metadata) {
  const xla_version version = {sizeof version, NULL, XLA_MAJOR_VERSION, XLA_MINOR_VERSION};
  metadata->api_version = version;
  /* libpace only queues work on the stream, so XLA may capture a call in a CUDA graph. */
  metadata->traits = XLA_COMMAND_BUFFER_COMPATIBLE;
  metadata->state_type_id = 0;
}

/* Traced points cannot raise an error in time, so bad ones give NaN, as GPU kernels do. */
static int has_bad_points_on_host(const call* c) {
  return c->context.backend == PACE_CPU && !c->tables[0].plan && pace_check_table(c->tables);
}

static xla_error* handle(xla_call_frame* frame, pace_status (*run)(const call*)) {
  if (frame->extension_start && frame->extension_start->type == XLA_METADATA_EXTENSION) {
    describe_handler(((xla_metadata_extension*)frame->extension_start)->metadata);
    return NULL;
  }
  const xla_buffer* buffers[ROLE_COUNT] = {0};
  call c = {0};
  if (!read_call(frame, buffers, &c)) {
    return failure(frame, PACE_ERROR_ARGUMENT, "the call was not made by this version of pypace");
  }
  if (c.context.backend == PACE_CUDA) {
    xla_error* error = read_stream_and_device(frame, &c.context);
    if (error) return error;
  }
  if (buffers[PLAN]) c.tables[0].plan = buffers[PLAN]->data;
  if (buffers[SECOND_PLAN]) c.tables[1].plan = buffers[SECOND_PLAN]->data;
  if (buffers[WORKSPACE]) {
    c.context.workspace = buffers[WORKSPACE]->data;
    c.context.workspace_bytes = member_bytes(buffers[WORKSPACE], 0);
  }

  const int64_t batch = integer_attribute(frame, "batch");
  const int64_t members = product(buffers[X]->dims, batch);
  pace_array arrays[ROLE_COUNT];
  for (int64_t index = 0; index < members; ++index) {
    for (int role = 0; role < ROLE_COUNT; ++role) {
      if (!buffers[role] || role == PLAN || role == SECOND_PLAN || role == WORKSPACE) continue;
      arrays[role] = member(buffers[role], batch, index);
      c.arrays[role] = &arrays[role];
    }
    if (c.arrays[COEFFS]) c.tables[0].coeffs = arrays[COEFFS].data;
    if (c.arrays[POINTS]) c.tables[0].points = arrays[POINTS].data;
    if (has_bad_points_on_host(&c)) {
      for (int role = OUT; role <= SUMS; ++role) { /* all ones is NaN in every dtype */
        if (buffers[role]) memset(arrays[role].data, 0xff, member_bytes(buffers[role], batch));
      }
      continue;
    }
    const pace_status status = run(&c);
    if (status) return failure(frame, status, pace_last_error());
  }
  return NULL;
}

/* ---- The operations --------------------------------------------------------------------- */

static pace_status evaluate(const call* c) {
  return pace_evaluate(c->tables, c->arrays[X], c->arrays[GATE], c->arrays[OUT], &c->context);
}

/* The sums are laid out like the coefficients. */
static pace_status gradient(const call* c) {
  const pace_table* table = c->tables;
  const int64_t shape[2] = {table->pieces, table->degree + 1};
  const int64_t size = c->arrays[SUMS]->dtype == PACE_FLOAT64 ? 8 : 4;
  const int64_t soa_strides[2] = {size, size * table->pieces};
  const pace_array sums = {c->arrays[SUMS]->data, c->arrays[SUMS]->dtype, 2, shape,
                           table->layout == PACE_SOA ? soa_strides : NULL};
  return pace_gradient(table, c->arrays[X], c->arrays[GATE], c->arrays[OUT], &sums, &c->context);
}

static pace_status softmax(const call* c) {
  return pace_softmax(c->tables, c->tables + 1, c->arrays[X], c->axis, c->arrays[OUT], &c->context);
}

static pace_status layer_norm(const call* c) {
  return pace_layer_norm(c->tables, c->arrays[X], c->arrays[WEIGHT], c->arrays[BIAS], c->eps,
                         c->arrays[OUT], &c->context);
}

static pace_status rms_norm(const call* c) {
  return pace_rms_norm(c->tables, c->arrays[X], c->arrays[WEIGHT], c->eps, c->arrays[OUT],
                       &c->context);
}

PACE_API xla_error* pace_xla_evaluate(xla_call_frame* frame) { return handle(frame, evaluate); }
PACE_API xla_error* pace_xla_gradient(xla_call_frame* frame) { return handle(frame, gradient); }
PACE_API xla_error* pace_xla_softmax(xla_call_frame* frame) { return handle(frame, softmax); }
PACE_API xla_error* pace_xla_layer_norm(xla_call_frame* frame) { return handle(frame, layer_norm); }
PACE_API xla_error* pace_xla_rms_norm(xla_call_frame* frame) { return handle(frame, rms_norm); }
