// See cuda_runtime_api.h.
#pragma once

typedef int libraryPropertyType;
