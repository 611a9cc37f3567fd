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
# nvcc takes two seconds to start on a file, so Meson joins them in fours, which take equally long.
sources += files(
  'rows/held_softmax.cu',
  'elementwise/gate_backward.cu',
  'backend.cu',
  'runtime.cu',

  'rows/streamed_softmax.cu',
  'columns/sweep.cu',
  'columns/channels.cu',
  'gpus.cu',

  'elementwise/scalar.cu',
  'elementwise/gradient.cu',
  'elementwise/packed_double.cu',
  'columns/run.cu',

  'elementwise/packed_float.cu',
  'columns/values.cu',
  'elementwise/packed_high_degree.cu',
  'prepare.cu',

  'rows/held_norm.cu',
  'rows/streamed_norm.cu',
  'columns/value_packs.cu',

  'choice.cpp',
)
