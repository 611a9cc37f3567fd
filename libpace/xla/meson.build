# JAX's handlers: a client of pace.h that links nothing of XLA's.
shared_library(
  'pace_xla',
  'handlers.c',
  include_directories: pace_include,
  gnu_symbol_visibility: 'hidden',
  # link_with and install_rpath would need patchelf to set the wheel's search path. Meson means
  # to refuse this option when it is spelled with one dash.
  link_args: [libpace.full_path(), '-Xlinker', '--rpath=$ORIGIN'],
  link_depends: libpace,
  install: true,
  install_dir: package_dir,
)
