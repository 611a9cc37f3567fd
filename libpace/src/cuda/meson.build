nvcc = meson.get_compiler('cuda')
if nvcc.version().version_compare('<12.0')
  error('libpace needs nvcc 12.0 or later, not', nvcc.version(), '(-Dcuda=disabled builds without it)')
endif

architectures = get_option('gpu_architectures')
if architectures.length() == 0
  # Machine code also runs on later GPUs of its major version: 86 serves Ada's 89.
  architectures = ['75', '80', '86', '90']
  if nvcc.version().version_compare('>=12.8')
    architectures += ['100', '120']
  endif
endif

names = []
foreach architecture : architectures
  code = 'sm_' + architecture
  names += code
  cuda_args += '-gencode=arch=compute_@0@,code=@1@'.format(architecture, code)
endforeach
# The driver compiles PTX for a GPU that has no machine code: 80's for Jetson, the last for new GPUs.
foreach architecture : architectures
  if architecture in ['80', architectures[-1]]
    names += 'compute_' + architecture
    cuda_args += '-gencode=arch=@0@,code=@0@'.format(names[-1])
  endif
endforeach
architecture_names = ' '.join(names)

defines += '-DPACE_CUDA_ARCHITECTURES="@0@"'.format(architecture_names)
cuda_args += [
  '-std=c++17',
  '--fmad=false',
  '-Xfatbin=-compress-all',
  '-Xcompiler=-fvisibility=hidden',
  '-DPACE_LOADS_IN_FLIGHT=@0@'.format(get_option('loads_in_flight')),
  '-DPACE_PREFETCH=@0@'.format(get_option('prefetch').to_int()),
]
dependencies += dependency('dl')
sources += files(
  'backend.cu',
  'choice.cpp',
  'columns/channels.cu',
  'columns/run.cu',
  'columns/sweep.cu',
  'columns/value_packs.cu',
  'columns/values.cu',
  'elementwise/gate_backward.cu',
  'elementwise/gradient.cu',
  'elementwise/packed_double.cu',
  'elementwise/packed_float.cu',
  'elementwise/packed_high_degree.cu',
  'elementwise/scalar.cu',
  'gpus.cu',
  'prepare.cu',
  'rows/held_norm.cu',
  'rows/held_softmax.cu',
  'rows/streamed_norm.cu',
  'rows/streamed_softmax.cu',
  'runtime.cu',
)
