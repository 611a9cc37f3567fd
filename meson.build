project(
  'libpace',
  'c',
  'cpp',
  version: '0.3.0',
  meson_version: '>=1.3',
  default_options: [
    'buildtype=release',
    'b_ndebug=if-release',
    'c_std=c99',
    'cpp_std=c++17',
    'unity=on',
    'warning_level=2',
  ],
)

subdir('libpace')

if get_option('editable')
  custom_target(
    output: 'pypace.pth',
    command: ['echo', meson.project_source_root()],
    capture: true,
    install: true,
    install_dir: python.get_install_dir(),
    install_tag: 'python-runtime',
  )
elif get_option('python')
  # exclude_directories takes no patterns.
  caches = run_command(
    'find',
    meson.current_source_dir() / 'pypace',
    ['-name', '__pycache__', '-printf', '%P\n'],
    check: true,
  )
  install_subdir(
    'pypace',
    install_dir: python.get_install_dir(),
    exclude_directories: caches.stdout().split(),
    install_tag: 'python-runtime',
  )
endif
