# JAX's handlers: a client of pace.h that links nothing of XLA's.
shared_library(
  'pace_xla',
  'handlers.c',
  include_directories: pace_include,
  gnu_symbol_visibility: 'hidden',
  # link_with would add a search path that only patchelf could take out of the wheel again.
  # None is needed, as pypace has loaded libpace by then.
  link_args: libpace.full_path(),
  link_depends: libpace,
  install: true,
  install_dir: package_dir,
)
