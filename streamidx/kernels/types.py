"""The array types of kernel signatures. Every array is one-dimensional and C-contiguous."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Bools: TypeAlias = NDArray[np.bool_]
U8: TypeAlias = NDArray[np.uint8]
U16: TypeAlias = NDArray[np.uint16]
U32: TypeAlias = NDArray[np.uint32]
U64: TypeAlias = NDArray[np.uint64]
I8: TypeAlias = NDArray[np.int8]
I16: TypeAlias = NDArray[np.int16]
I32: TypeAlias = NDArray[np.int32]
I64: TypeAlias = NDArray[np.int64]
F32: TypeAlias = NDArray[np.float32]
F64: TypeAlias = NDArray[np.float64]

# Casts within kernels, where every integer is an `int` to the type checker. An unsigned index saves numba's test for
# a negative one; a signed constant saves compiling a subroutine again for that one value.
int64: Any = np.int64
uint64: Any = np.uint64
