#!/bin/sh
# Lets a stable rustdoc write JSON. If cargo saw this variable, it would rebuild the dependencies.
RUSTC_BOOTSTRAP=1 exec rustdoc "$@"
