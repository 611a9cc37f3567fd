/* Compiles only if libpace/xla/xla_abi.h agrees with jaxlib's header. */
#include "xla/ffi/api/c_api.h"
#include "xla_abi.h"

#define SAME(ours, theirs) static_assert((long)(ours) == (long)(theirs), #ours)
#define RENAMED(ours, our_field, theirs, their_field)             \
  SAME(offsetof(ours, our_field), offsetof(theirs, their_field)); \
  SAME(sizeof(((ours*)0)->our_field), sizeof(((theirs*)0)->their_field))
#define FIELD(ours, theirs, field) RENAMED(ours, field, theirs, field)

SAME(XLA_MAJOR_VERSION, XLA_FFI_API_MAJOR);
static_assert(XLA_MINOR_VERSION <= XLA_FFI_API_MINOR, "XLA refuses handlers newer than itself");
SAME(XLA_METADATA_EXTENSION, XLA_FFI_Extension_Metadata);
SAME(XLA_COMMAND_BUFFER_COMPATIBLE, XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE);
SAME(XLA_INVALID_ARGUMENT, XLA_FFI_Error_Code_INVALID_ARGUMENT);
SAME(XLA_RESOURCE_EXHAUSTED, XLA_FFI_Error_Code_RESOURCE_EXHAUSTED);
SAME(XLA_INTERNAL, XLA_FFI_Error_Code_INTERNAL);
SAME(XLA_U8, XLA_FFI_DataType_U8);
SAME(XLA_F16, XLA_FFI_DataType_F16);
SAME(XLA_F32, XLA_FFI_DataType_F32);
SAME(XLA_F64, XLA_FFI_DataType_F64);
SAME(XLA_BF16, XLA_FFI_DataType_BF16);

SAME(sizeof(xla_version), sizeof(XLA_FFI_Api_Version));
FIELD(xla_version, XLA_FFI_Api_Version, major_version);
FIELD(xla_version, XLA_FFI_Api_Version, minor_version);

FIELD(xla_metadata, XLA_FFI_Metadata, api_version);
FIELD(xla_metadata, XLA_FFI_Metadata, traits);
FIELD(xla_metadata, XLA_FFI_Metadata, state_type_id);
FIELD(xla_metadata_extension, XLA_FFI_Metadata_Extension, extension_base.type);
FIELD(xla_metadata_extension, XLA_FFI_Metadata_Extension, metadata);

SAME(sizeof(xla_error_request), sizeof(XLA_FFI_Error_Create_Args));
FIELD(xla_error_request, XLA_FFI_Error_Create_Args, message);
FIELD(xla_error_request, XLA_FFI_Error_Create_Args, errc);

SAME(sizeof(xla_stream_request), sizeof(XLA_FFI_Stream_Get_Args));
FIELD(xla_stream_request, XLA_FFI_Stream_Get_Args, ctx);
FIELD(xla_stream_request, XLA_FFI_Stream_Get_Args, stream);

SAME(sizeof(xla_ordinal_request), sizeof(XLA_FFI_DeviceOrdinal_Get_Args));
FIELD(xla_ordinal_request, XLA_FFI_DeviceOrdinal_Get_Args, ctx);
FIELD(xla_ordinal_request, XLA_FFI_DeviceOrdinal_Get_Args, device_ordinal);

RENAMED(xla_api, create_error, XLA_FFI_Api, XLA_FFI_Error_Create);
RENAMED(xla_api, get_stream, XLA_FFI_Api, XLA_FFI_Stream_Get);
RENAMED(xla_api, get_device_ordinal, XLA_FFI_Api, XLA_FFI_DeviceOrdinal_Get);

FIELD(xla_buffer, XLA_FFI_Buffer, dtype);
FIELD(xla_buffer, XLA_FFI_Buffer, data);
FIELD(xla_buffer, XLA_FFI_Buffer, rank);
FIELD(xla_buffer, XLA_FFI_Buffer, dims);

FIELD(xla_buffers, XLA_FFI_Args, size);
FIELD(xla_buffers, XLA_FFI_Rets, size);
RENAMED(xla_buffers, buffers, XLA_FFI_Args, args);
RENAMED(xla_buffers, buffers, XLA_FFI_Rets, rets);

FIELD(xla_text, XLA_FFI_ByteSpan, ptr);
FIELD(xla_text, XLA_FFI_ByteSpan, len);
FIELD(xla_scalar, XLA_FFI_Scalar, value);
FIELD(xla_array, XLA_FFI_Array, size);
FIELD(xla_array, XLA_FFI_Array, data);
FIELD(xla_attributes, XLA_FFI_Attrs, size);
FIELD(xla_attributes, XLA_FFI_Attrs, names);
FIELD(xla_attributes, XLA_FFI_Attrs, attrs);

FIELD(xla_call_frame, XLA_FFI_CallFrame, extension_start);
FIELD(xla_call_frame, XLA_FFI_CallFrame, api);
FIELD(xla_call_frame, XLA_FFI_CallFrame, ctx);
FIELD(xla_call_frame, XLA_FFI_CallFrame, args);
FIELD(xla_call_frame, XLA_FFI_CallFrame, rets);
FIELD(xla_call_frame, XLA_FFI_CallFrame, attrs);
