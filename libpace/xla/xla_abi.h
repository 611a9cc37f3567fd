/* The parts of XLA's foreign function interface, version 0.3, that the handlers use.
 * tests/xla/check_abi.cpp compares them with jaxlib's own header. */
#ifndef PACE_XLA_ABI_H
#define PACE_XLA_ABI_H

#include <stddef.h>
#include <stdint.h>

enum { XLA_MAJOR_VERSION = 0, XLA_MINOR_VERSION = 3 };
enum { XLA_METADATA_EXTENSION = 1 };
enum { XLA_COMMAND_BUFFER_COMPATIBLE = 1 };
enum { XLA_INVALID_ARGUMENT = 3, XLA_RESOURCE_EXHAUSTED = 8, XLA_INTERNAL = 13 };
enum { XLA_U8 = 6, XLA_F16 = 10, XLA_F32 = 11, XLA_F64 = 12, XLA_BF16 = 16 };

typedef struct xla_error xla_error;

typedef struct xla_extension {
  size_t struct_size;
  int type;
  struct xla_extension* next;
} xla_extension;

typedef struct {
  size_t struct_size;
  xla_extension* extension_start;
  int major_version;
  int minor_version;
} xla_version;

typedef struct {
  size_t struct_size;
  xla_version api_version;
  uint32_t traits;
  int64_t state_type_id;
} xla_metadata;

typedef struct {
  xla_extension extension_base;
  xla_metadata* metadata;
} xla_metadata_extension;

typedef struct {
  size_t struct_size;
  xla_extension* extension_start;
  const char* message;
  int errc;
} xla_error_request;

typedef struct {
  size_t struct_size;
  xla_extension* extension_start;
  void* ctx;
  void* stream;
} xla_stream_request;

typedef struct {
  size_t struct_size;
  xla_extension* extension_start;
  void* ctx;
  int32_t device_ordinal;
} xla_ordinal_request;

/* Later versions add functions at the end. */
typedef struct {
  size_t struct_size;
  xla_extension* extension_start;
  xla_version api_version;
  const void* internal_api;
  xla_error* (*create_error)(xla_error_request*);
  void (*unused_before_stream[3])(void);
  xla_error* (*get_stream)(xla_stream_request*);
  void (*unused_before_ordinal[12])(void);
  xla_error* (*get_device_ordinal)(xla_ordinal_request*);
} xla_api;

/* Dense and row-major, as pypace asks when it lowers a call. */
typedef struct {
  size_t struct_size;
  xla_extension* extension_start;
  int dtype;
  void* data;
  int64_t rank;
  int64_t* dims;
} xla_buffer;

/* A call's operands, or its results. */
typedef struct {
  size_t struct_size;
  xla_extension* extension_start;
  int64_t size;
  int* types;
  void** buffers;
} xla_buffers;

typedef struct {
  const char* ptr;
  size_t len;
} xla_text;

typedef struct {
  int dtype;
  void* value;
} xla_scalar;

typedef struct {
  int dtype;
  size_t size;
  void* data;
} xla_array;

typedef struct {
  size_t struct_size;
  xla_extension* extension_start;
  int64_t size;
  int* types;
  xla_text** names;
  void** attrs;
} xla_attributes;

typedef struct {
  size_t struct_size;
  xla_extension* extension_start;
  const xla_api* api;
  void* ctx;
  int stage;
  xla_buffers args;
  xla_buffers rets;
  xla_attributes attrs;
  void* future;
} xla_call_frame;

#endif /* PACE_XLA_ABI_H */
