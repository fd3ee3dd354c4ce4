"""Function transforms: `grad`, Jacobians, `vmap`, `jit`, `checkpoint` and control flow."""
