project(
  'libpace',
  'c',
  'cpp',
  version: '0.1.0',
  meson_version: '>=1.3',
  default_options: [
    'buildtype=release',
    'b_ndebug=if-release',
    'c_std=c99',
    'cpp_std=c++17',
    'warning_level=2',
  ],
)

subdir('libpace')

if get_option('python')
  install_subdir(
    'pypace',
    install_dir: python.get_install_dir(),
    exclude_directories: ['__pycache__'],
    install_tag: 'python-runtime',
  )
endif
