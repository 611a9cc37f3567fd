/* XLA's way into libpace, on the CPU and on GPUs. pypace/_frameworks/jax/ffi.py makes the calls.
 *
 * A call's attributes:
 *   version  of the libpace that made the call, and with it the plans
 *   slots    the slot of each operand, and then of each result
 *   tables   the bytes of one pace_table, or two for softmax, without their pointers
 *   backend, flags    for the pace_context
 *   batch    how many leading dimensions are looped over; plans and the workspace have none
 *   axis, eps         for the row operations
 */
#include <string.h>

#include "pace.h"
#include "xla_abi.h"

/* What a buffer is for. An operation's inputs and results count up from INPUT and RESULT, in the
 * order of its parameters. */
enum { INPUT = 0, PLAN = 4, COEFFS = 6, POINTS, ORIGINS, RESULT = 9, WORKSPACE = 12, SLOT_COUNT };

/* One member of a batch. */
typedef struct {
  const pace_array* arrays[SLOT_COUNT]; /* NULL where the call has none */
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

/* Sorts the buffers by slot and copies the tables. Gives 0 unless this version made the call. */
static int read_call(const xla_call_frame* frame, const xla_buffer** buffers, call* into) {
  if (!reads(attribute(frame, "version"), pace_version())) return 0;
  const xla_array* slots = attribute(frame, "slots");
  const xla_array* tables = attribute(frame, "tables");
  const int64_t operands = frame->args.size, count = operands + frame->rets.size;
  if (!slots || !tables || slots->size != (size_t)count) return 0;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t slot = ((const int64_t*)slots->data)[i];
    if (slot < 0 || slot >= SLOT_COUNT) return 0;
    buffers[slot] = i < operands ? frame->args.buffers[i] : frame->rets.buffers[i - operands];
  }
  const size_t bytes = (buffers[PLAN + 1] ? 2 : 1) * sizeof(pace_table);
  if (!buffers[INPUT] || tables->size * sizeof(int64_t) != bytes) return 0;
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

/* The bytes of one element, or 0 for a type that pypace never passes. */
static size_t element_bytes(const xla_buffer* buffer, pace_dtype* dtype) {
  switch (buffer->dtype) {
    case XLA_F64:
      *dtype = PACE_FLOAT64;
      return 8;
    case XLA_F32:
      *dtype = PACE_FLOAT32;
      return 4;
    case XLA_F16:
      *dtype = PACE_FLOAT16;
      return 2;
    case XLA_BF16:
      *dtype = PACE_BFLOAT16;
      return 2;
    case XLA_U8:
      *dtype = -1;
      return 1; /* Plain bytes, which libpace would refuse as an array. */
    default:
      return 0;
  }
}

/* The bytes of one member: what follows the first `batch` dimensions. */
static size_t member_bytes(const xla_buffer* buffer, int64_t batch) {
  pace_dtype dtype;
  return element_bytes(buffer, &dtype) *
         (size_t)product(buffer->dims + batch, buffer->rank - batch);
}

static pace_array member(const xla_buffer* buffer, int64_t batch, int64_t index) {
  pace_array array = {(char*)buffer->data + index * member_bytes(buffer, batch), 0,
                      (int32_t)(buffer->rank - batch), buffer->dims + batch, NULL};
  element_bytes(buffer, &array.dtype);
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
  const xla_buffer* buffers[SLOT_COUNT] = {0};
  call c = {0};
  if (!read_call(frame, buffers, &c)) {
    return failure(frame, PACE_ERROR_ARGUMENT, "the call was not made by this version of pypace");
  }
  for (int slot = 0; slot < SLOT_COUNT; ++slot) {
    pace_dtype dtype;
    if (buffers[slot] && !element_bytes(buffers[slot], &dtype)) {
      return failure(frame, PACE_ERROR_ARGUMENT, "an operand has a dtype that libpace lacks");
    }
  }
  if (c.context.backend == PACE_CUDA) {
    xla_error* error = read_stream_and_device(frame, &c.context);
    if (error) return error;
  }
  if (buffers[PLAN]) c.tables[0].plan = buffers[PLAN]->data;
  if (buffers[PLAN + 1]) c.tables[1].plan = buffers[PLAN + 1]->data;
  if (buffers[WORKSPACE]) {
    c.context.workspace = buffers[WORKSPACE]->data;
    c.context.workspace_bytes = member_bytes(buffers[WORKSPACE], 0);
  }

  const int64_t batch = integer_attribute(frame, "batch");
  const int64_t members = product(buffers[INPUT]->dims, batch);
  pace_array arrays[SLOT_COUNT];
  for (int64_t index = 0; index < members; ++index) {
    for (int slot = 0; slot < SLOT_COUNT; ++slot) {
      if (!buffers[slot] || slot == PLAN || slot == PLAN + 1 || slot == WORKSPACE) continue;
      arrays[slot] = member(buffers[slot], batch, index);
      c.arrays[slot] = &arrays[slot];
    }
    if (c.arrays[COEFFS]) c.tables[0].coeffs = arrays[COEFFS].data;
    if (c.arrays[POINTS]) c.tables[0].points = arrays[POINTS].data;
    if (c.arrays[ORIGINS]) c.tables[0].origins = arrays[ORIGINS].data;
    if (has_bad_points_on_host(&c)) {
      for (int slot = RESULT; slot < WORKSPACE; ++slot) { /* All ones is NaN in every dtype. */
        if (buffers[slot]) memset(arrays[slot].data, 0xff, member_bytes(buffers[slot], batch));
      }
      continue;
    }
    const pace_status status = run(&c);
    if (status) return failure(frame, status, pace_last_error());
  }
  return NULL;
}

/* ---- The operations --------------------------------------------------------------------- */

#define IN(index) c->arrays[INPUT + index]
#define OUT(index) c->arrays[RESULT + index]

/* The handler for the libpace function of this name, given its arguments before the context. */
#define HANDLER(name, ...)                                                                 \
  static pace_status name(const call* c) { return pace_##name(__VA_ARGS__, &c->context); } \
  PACE_API xla_error* pace_xla_##name(xla_call_frame* frame) { return handle(frame, name); }

HANDLER(evaluate, c->tables, IN(0), IN(1), OUT(0))
HANDLER(softmax, c->tables, c->tables + 1, IN(0), c->axis, OUT(0))
HANDLER(layer_norm, c->tables, IN(0), IN(1), IN(2), c->eps, OUT(0))
HANDLER(rms_norm, c->tables, IN(0), IN(1), c->eps, OUT(0))
HANDLER(evaluate_backward, c->tables, IN(0), IN(1), IN(2), OUT(0), OUT(1))
HANDLER(softmax_backward, c->tables, c->tables + 1, IN(0), IN(1), c->axis, OUT(0))
HANDLER(layer_norm_backward, c->tables, IN(0), IN(1), IN(2), IN(3), c->eps, OUT(0), OUT(1), OUT(2))
HANDLER(rms_norm_backward, c->tables, IN(0), IN(1), IN(2), c->eps, OUT(0), OUT(1))

/* The sums are laid out like the coefficients, which may be flat. */
static pace_status gradient(const call* c) {
  const pace_table* table = c->tables;
  if (!OUT(1)) return pace_gradient(table, IN(0), IN(1), OUT(0), NULL, &c->context);
  const int64_t shape[3] = {table->pieces, table->degree + 1, table->columns};
  const int64_t size = OUT(1)->dtype == PACE_FLOAT64 ? 8 : 4; /* Sums are never 16-bit. */
  const int64_t all_columns = size * (table->column_use ? table->columns : 1);
  const int64_t soa_strides[3] = {all_columns, all_columns * table->pieces, size};
  const pace_array sums = {OUT(1)->data, OUT(1)->dtype, table->column_use ? 3 : 2, shape,
                           table->layout == PACE_SOA ? soa_strides : NULL};
  return pace_gradient(table, IN(0), IN(1), OUT(0), &sums, &c->context);
}

PACE_API xla_error* pace_xla_gradient(xla_call_frame* frame) { return handle(frame, gradient); }
