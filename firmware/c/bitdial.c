/* The bitdial driver. Its parts share their private functions, and so are compiled as one file. */
#include "bitdial.h"

#include "driver/access.c"

#include "driver/running.c"

#include "driver/loading.c"

#include "driver/arrays.c"
