// The one module that the library loads.
#include "attention.cu"
#include "product.cu"
#include "rows.cu"
#include "sample.cu"
#include "store.cu"
