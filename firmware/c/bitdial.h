/* The bitdial driver: C99, with no heap, no operating system and no C library.
 *
 * Calls on one core must not overlap, except for bitdial_interrupt().
 */
#ifndef BITDIAL_H
#define BITDIAL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "bitdial_format.h"
#include "bitdial_registers.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum bitdial_result {
    BITDIAL_OK,
    BITDIAL_RUNNING,       /* A run is under way, and the call has changed nothing. */
    BITDIAL_BAD_ARGUMENT,  /* `failure` says which. */
    BITDIAL_BAD_IMAGE,     /* No image, or a truncated, damaged, older or newer one. See `failure`. */
    BITDIAL_WRONG_CORE,    /* No core, or not the one compiled for. `failure` names the field. */
    BITDIAL_BAD_MEMORY,    /* Too small, misaligned or out of the core's reach. `failure` says which. */
    BITDIAL_NO_RESULT,     /* There is no good run to read, or no input to run on. */
    BITDIAL_FAULT,         /* The core stopped with an error. */
    BITDIAL_WAS_RESET,     /* The core has been reset. Write the inputs again, and run again. */
    BITDIAL_TIMEOUT,       /* The run took too long, and has been abandoned. */
    BITDIAL_STUCK,         /* The core cannot stop, because its memory does not answer. */
    BITDIAL_COLLAPSED      /* At these bit widths the model no longer follows its float model. */
} bitdial_result;

/* The details of the last failure. */
typedef struct bitdial_failure {
    const char *what;         /* For example "checksum", "rows" or "timeout". */
    uint32_t found, expected; /* The two numbers, if the failure is that they differ. */

    /* These describe the last run that failed. */
    uint32_t fault;    /* A BITDIAL_FAULT_ value. */
    uint32_t offset;   /* Where the illegal instruction or the failed burst is in the model's memory. */
    uint32_t computes; /* How many compute instructions completed. The model's header names their layers. */
} bitdial_failure;

/* One core, and the hooks that reach it. Fill in the members down to `interrupts`; leave the rest zero. */
typedef struct bitdial_core {
    void *context; /* The first argument of every hook. */

    /* One 32-bit access, at a byte offset from the first register. Accesses must stay in order. */
    uint32_t (*read)(void *context, uint32_t offset);
    void (*write)(void *context, uint32_t offset, uint32_t value);

    /* Write back, or drop, every cache line that a range touches, and wait for that to end. Either may be
     * NULL if there is no cache, and the processor keeps memory and register accesses in order. */
    void (*flush)(void *context, const void *start, size_t size);
    void (*invalidate)(void *context, void *start, size_t size);

    /* A clock in any unit, which may wrap at 2^32, and the ticks that a run may take: 1 to 2^31 - 1. */
    uint32_t (*now)(void *context);
    uint32_t timeout;

    /* May be NULL. bitdial_run() calls it between polls. It must return even if no interrupt comes. */
    void (*idle)(void *context);
    bool interrupts; /* Whether the end of a run raises `irq`. */

    bitdial_failure failure;

    /* Private to the driver. */
    struct bitdial_model *running;
    uint32_t started;
    uint32_t resets; /* Counts the resets that have been noticed. */
} bitdial_core;

/* A loaded image. Any number can share a core, each with its own memory. */
typedef struct bitdial_model {
    uint32_t cycles; /* How long the last good run took. */

    /* Private to the driver. */
    bitdial_core *core;
    const uint8_t *file, *widths;
    uint8_t *memory;
    uint8_t bits;
    bool finished;
    uint32_t resets;      /* The core's count when the memory was filled. */
    uint32_t lost_inputs; /* Bit n % 32 is set from a reset until input n is written again. */
    uint32_t base, base_high, header[BITDIAL_HEADER_BYTES / 4];
} bitdial_model;

/* Checks an image file, checks it against the core, and copies its data to `memory`. `address` is where
 * that memory lies on the core's bus, a multiple of 4096. A failed call leaves the memory as it was.
 *
 * The file must stay: the driver goes on reading its header, and copies its data again after a reset. It may
 * not overlap the memory, unless its data is in place already: see bitdial_data_offset(). */
bitdial_result bitdial_load(bitdial_model *model, bitdial_core *core, const void *file, size_t file_size,
                            void *memory, size_t memory_size, uint64_t address);

/* Returns where the data starts in the file, a multiple of 4096, or 0 if the file is too short to say. If the
 * model's memory starts there, bitdial_load() copies nothing. */
uint32_t bitdial_data_offset(const void *file, size_t file_size);

/* Set the bit widths of later runs, which are 8 at first. No weights are moved. bitdial_set_bits() is Python's
 * bits=n, so some layers stay wider. bitdial_set_widths() takes a bit width for each layer with weights,
 * and keeps the pointer.
 *
 * Both refuse widths that have collapsed, and then change nothing. bitdial_load() refuses a model that
 * has collapsed at 8 bits. */
bitdial_result bitdial_set_bits(bitdial_model *model, unsigned bits);
bitdial_result bitdial_set_widths(bitdial_model *model, const uint8_t *widths, size_t count);

/* Write one sample of an input, which keeps its values until it is written again or the core is reset.
 * `count` must be the sample's number of elements. Floats are what the source model takes, in its order.
 * Codes are in (height, width, channel) order, and of the size that NET_INPUT_0_CODE_BYTES gives. */
bitdial_result bitdial_write_floats(bitdial_model *model, unsigned input, unsigned sample,
                                    const float *values, size_t count);
bitdial_result bitdial_write_codes(bitdial_model *model, unsigned input, unsigned sample, const int8_t *codes,
                                   size_t count);
bitdial_result bitdial_write_codes16(bitdial_model *model, unsigned input, unsigned sample,
                                     const int16_t *codes, size_t count);

/* Computes one element of an array. It may be called more than once for each. */
typedef float bitdial_source(const void *context, uint32_t index);

/* Like bitdial_write_floats(), for an array that is computed as it is written. */
bitdial_result bitdial_write_from(bitdial_model *model, unsigned input, unsigned sample,
                                  bitdial_source *source, const void *context, size_t count);

/* Read one sample of an output, after a good run. If the call fails, the array's contents mean nothing.
 *
 * The values are the core's, before any softmax or decoding that Python would go on to do. Unless
 * NET_STEPS_LEFT in the model's header is 0, your program must do the steps that NET_STEPS lists. */
bitdial_result bitdial_read_floats(bitdial_model *model, unsigned output, unsigned sample, float *values,
                                   size_t count);
bitdial_result bitdial_read_codes(bitdial_model *model, unsigned output, unsigned sample, int32_t *codes,
                                  size_t count);

/* Calls bitdial_start(), and then bitdial_poll() until the run has ended. */
bitdial_result bitdial_run(bitdial_model *model);

/* Starts a run, and returns without waiting for it. */

bitdial_result bitdial_start(bitdial_model *model);

/* Returns BITDIAL_RUNNING until the run ends, and then, once, how it ended. It stops a run that is late. */
bitdial_result bitdial_poll(bitdial_core *core);

/* Call this from the handler of `irq`. It only lowers the line, until the next start. */
void bitdial_interrupt(bitdial_core *core);

/* Abandons any run, and waits at most the timeout for the core's bursts to end. */
bitdial_result bitdial_stop(bitdial_core *core);

/* ---- For net_write_arguments(), in the header of a model that takes token ids ---- */

/* Reads an element of an array of little-endian floats. */
float bitdial_float_at(const void *bytes, uint32_t index);

/* Refuses an id that is not from 0 to `rows - 1`. It is inline, so that other models do not pay for it. */
static inline bitdial_result bitdial_check_ids(bitdial_model *model, bitdial_source *ids, const void *context,
                                               uint32_t count, uint32_t rows) {
    if (!model->file) return BITDIAL_BAD_ARGUMENT;
    for (uint32_t place = 0; place < count; ++place) {
        const float id = ids(context, place);
        if (id >= 0 && id < (float)rows) continue;
        model->core->failure.what = "id";
        model->core->failure.found = place;
        model->core->failure.expected = rows;
        return BITDIAL_BAD_ARGUMENT;
    }
    return BITDIAL_OK;
}

#ifdef __cplusplus
}
#endif

#endif
