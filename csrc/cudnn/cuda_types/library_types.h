// Stands in for the CUDA header of this name, for the reason given in cuda_runtime_api.h.
#pragma once

typedef int libraryPropertyType;
