sources += files(
  'backend.cpp',
  'columns.cpp',
  'elementwise.cpp',
  'prepare.cpp',
  'row_gradients.cpp',
  'rows.cpp',
  'scalar.cpp',
  'staging.cpp',
  'threads.cpp',
)

# One source, compiled for each instruction set. backend.cpp chooses among them at run time.
if host_machine.cpu_family() == 'x86_64'
  avx2 = ['-mavx2', '-mfma', '-mf16c']
  avx512 = ['-mavx512f', '-mavx512vl', '-mavx512bw', '-mavx512dq', '-mprefer-vector-width=512']
  # Without FMA every step is a call into libm, which no optimising would make up for.
  instruction_sets = {'baseline': ['-O1'], 'avx2': avx2, 'avx512': avx2 + avx512}
else
  instruction_sets = {'baseline': []}
endif

# GCC would turn the copies between batches into calls, and clone loops to no gain.
loop_args = meson.get_compiler('cpp').get_supported_arguments(
  '-fno-tree-loop-distribute-patterns',
  '-fno-ipa-cp-clone',
)

cpu_kernels = []
foreach name, flags : instruction_sets
  cpu_kernels += static_library(
    'pace_' + name,
    'simd/kernels.cpp',
    include_directories: includes,
    cpp_args: host_args + loop_args + flags + ['-DPACE_ISA=' + name],
    gnu_symbol_visibility: 'hidden',
  )
endforeach
