/* ---- Reaching the file and the registers ---- */

#define HEADER(field) (model->header[BITDIAL_HEADER_##field / 4])
#define TENSOR(field) (record[BITDIAL_TENSOR_##field / 4])
#define TENSOR_WORDS (BITDIAL_TENSOR_BYTES / 4)

#define FULL_WIDTH 8u
#define SCALING_BYTES 8u /* One channel's gain and offset, as floats. */

/* Marks small functions that would make the driver larger if they were inlined. */
#ifdef __GNUC__
#define OUT_OF_LINE __attribute__((noinline))
#else
#define OUT_OF_LINE
#endif

typedef char floats_have_32_and_64_bits[sizeof(float) == 4 && sizeof(double) == 8 ? 1 : -1];

/* Reads a little-endian word. The file may lie at any address, and the processor may be big-endian. */
OUT_OF_LINE static uint32_t word(const uint8_t *bytes) {
    return bytes[0] | (uint32_t)bytes[1] << 8 | (uint32_t)bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}

OUT_OF_LINE static void decode(uint32_t *words, const uint8_t *bytes, uint32_t count) {
    for (; count; --count, bytes += 4) *words++ = word(bytes);
}

static const uint8_t *tensor_bytes(const uint8_t *file, uint32_t index) {
    return file + BITDIAL_HEADER_BYTES + index * BITDIAL_TENSOR_BYTES;
}

OUT_OF_LINE static void read_record(uint32_t *record, const uint8_t *file, uint32_t index) {
    decode(record, tensor_bytes(file, index), TENSOR_WORDS);
}

/* Returns the records of the layers with weights. The exceptions to their shares follow them. */
static const uint8_t *layer_records(const bitdial_model *model) {
    return tensor_bytes(model->file, HEADER(INPUTS) + HEADER(OUTPUTS));
}

static uint32_t read_register(bitdial_core *core, uint32_t offset) {
    return core->read(core->context, offset);
}

static void write_register(bitdial_core *core, uint32_t offset, uint32_t value) {
    core->write(core->context, offset, value);
}

OUT_OF_LINE static void flush(bitdial_core *core, const void *start, size_t size) {
    if (core->flush) core->flush(core->context, start, size);
}

/* Records the details of a failure, and returns `result`. */
static bitdial_result fail(bitdial_core *core, bitdial_result result, const char *what, uint32_t found,
                           uint32_t expected) {
    core->failure.what = what;
    core->failure.found = found;
    core->failure.expected = expected;
    return result;
}

/* ---- Noticing a reset ---- */

/* Returns the number of resets so far. The core has no flag that records a reset, so the lowest bit of
 * WATCHDOG serves as one: a reset clears it, and only this function sets it. */
static uint32_t count_resets(bitdial_core *core) {
    const uint32_t watchdog = read_register(core, BITDIAL_REG_WATCHDOG);
    if (!(watchdog & 1)) {
        write_register(core, BITDIAL_REG_WATCHDOG, watchdog | 1);
        ++core->resets;
    }
    return core->resets;
}

static bitdial_result make_ready(bitdial_model *model);
static uint32_t crc32(const uint8_t *bytes, const uint8_t *end);
