// Stands in for the CUDA header of this name. With library_types.h, it declares the only three CUDA
// types that cuDNN's headers use, so that our cuDNN library builds without a CUDA toolkit.
#pragma once

#include <stddef.h>

typedef struct CUstream_st* cudaStream_t;
typedef struct CUgraph_st* cudaGraph_t;
