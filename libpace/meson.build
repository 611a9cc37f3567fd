pace_include = include_directories('include')
for_python = get_option('python')

sources = files(
  'src/api/columns.cpp',
  'src/api/evaluate.cpp',
  'src/api/rows.cpp',
  'src/api/system.cpp',
  'src/api/table.cpp',
  'src/api/table_checks.cpp',
  'src/failure.cpp',
  'src/geometry.cpp',
  'src/overlap.cpp',
  'src/view.cpp',
)
includes = [pace_include, include_directories('src')]
dependencies = [dependency('threads')]
defines = ['-DPACE_VERSION="@0@"'.format(meson.project_version())]
# Every fused multiply-add is spelled out, so that all back ends give the same bits.
host_args = ['-ffp-contract=off', '-fno-math-errno', '-fno-trapping-math']
# The core joins conditions with & on purpose, and no C++ type crosses our ABI.
host_args += meson.get_compiler('cpp').get_supported_arguments(
  '-Wno-bitwise-conditional-parentheses',
  '-Wno-bitwise-instead-of-logical',
  '-Wno-psabi',
)
cuda_args = []
architecture_names = false

subdir('src/cpu')

if add_languages('cuda', native: false, required: get_option('cuda'))
  subdir('src/cuda')
elif get_option('cuda').auto()
  nvcc = find_program('nvcc', required: false)
  if nvcc.found()
    error(
      nvcc.full_path(),
      'cannot build a program, perhaps because the C++ compiler is too new for it (see the log).',
      'To build for the CPU only, give meson -Dcuda=disabled or pip -Csetup-args=-Dcuda=disabled.',
    )
  endif
  warning('nvcc was not found on PATH (try /usr/local/cuda/bin): building for the CPU only')
endif

if for_python
  python = import('python').find_installation(pure: false, modules: ['cffi'])
  package_dir = python.get_install_dir() / '_libpace'
  # A wheel holds no symbolic links, so its copy has no version in its name.
  placement = {'install_dir': package_dir}
else
  placement = {'version': meson.project_version(), 'soversion': '1'}
endif

exports = meson.current_source_dir() / 'exports.map'
libpace = shared_library(
  'pace',
  sources,
  include_directories: includes,
  cpp_args: defines + host_args,
  cuda_args: defines + cuda_args,
  gnu_symbol_visibility: 'inlineshidden',
  dependencies: dependencies,
  link_with: cpu_kernels,
  link_args: ['-Xlinker', '--version-script=' + exports],
  link_depends: exports,
  install: true,
  kwargs: placement,
)

if for_python
  install_data('include/pace.h', install_dir: package_dir / 'include', install_tag: 'python-runtime')
  install_data('python/__init__.py', install_dir: package_dir, install_tag: 'python-runtime')
  custom_target(
    input: ['python/declare.py', 'include/pace.h', 'python/dlpack.cdef'],
    output: 'declarations.py',
    command: [python, '@INPUT@', '@OUTPUT@'],
    install: true,
    install_dir: package_dir,
    install_tag: 'python-runtime',
  )
  subdir('xla')
else
  install_headers('include/pace.h')
  import('pkgconfig').generate(
    name: 'pace',
    description: 'Piecewise polynomial approximation on GPUs and CPUs',
    libraries: ['-L${libdir}', '-lpace'],
  )
endif

summary('CUDA', architecture_names, bool_yn: true)
