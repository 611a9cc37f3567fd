# JAX's handlers: a client of pace.h that links nothing of XLA's.
shared_library(
  'pace_xla',
  'handlers.c',
  include_directories: pace_include,
  gnu_symbol_visibility: 'hidden',
  link_with: libpace,
  install: true,
  install_dir: package_dir,
  install_rpath: '$ORIGIN',
)
